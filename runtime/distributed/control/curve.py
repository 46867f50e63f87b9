"""ZMQ CURVE for the sockets that face a network: encrypted, and with both ends known."""

import hashlib
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

# ZMQ allocates what a frame's header asks for, also before the peer has proved anything.
_LARGEST_FRAME = 64 << 20


@dataclass(frozen=True)
class ClusterKeys:
    """A cluster's secret, from which come the CURVE key pairs of its listeners and its callers."""

    secret: bytes = field(repr=False)

    @classmethod
    def from_token(cls, token: str) -> "ClusterKeys":
        """Stretch a token with scrypt, as whoever records a key exchange can guess it offline."""
        secret = hashlib.scrypt(
            token.encode(errors="surrogateescape"),
            salt=b"flipserve cluster token",
            n=1 << 15,
            r=8,
            p=2,
            maxmem=64 << 20,
            dklen=32,
        )
        return cls(secret)

    def derive(self, purpose: str) -> bytes:
        return hashlib.blake2b(purpose.encode(), key=self.secret, digest_size=32).digest()

    def pair(self, role: str) -> tuple[bytes, bytes]:
        """Return a role's public key and private key, in Z85."""
        private = z85.encode(self.derive(role))
        return zmq.curve_public(private), private


@dataclass(frozen=True)
class SecureAddress:
    """A TCP address that only the holders of the cluster's keys can connect to or listen at."""

    url: str
    keys: ClusterKeys
    peers: int | None = None  # the port closes once so many have connected; None keeps it open

    def connect(self, socket: zmq.Socket) -> None:
        self.prepare(socket)
        socket.curve_publickey, socket.curve_secretkey = self.keys.pair("connects")
        socket.curve_serverkey = self.keys.pair("listens")[0]
        socket.connect(self.url)

    def prepare(self, socket: zmq.Socket) -> None:
        socket.linger = 0
        socket.maxmsgsize = _LARGEST_FRAME
        socket.ipv6 = "[" in self.url


def tcp_url(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
