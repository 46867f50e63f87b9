"""ZMQ CURVE for the sockets that face a network: encrypted, and with both ends known."""

import hashlib
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

# ZMQ allocates what a frame's header asks for, also before the peer has proved anything.
_LARGEST_FRAME = 64 << 20


@dataclass(frozen=True)
class ClusterKeys:
    """One pair for the ends that listen and one for the ends that connect."""

    secret: bytes = field(repr=False)

    @classmethod
    def from_token(cls, token: str) -> "ClusterKeys":
        """Slow on purpose: whoever records a key exchange can try tokens against it at home."""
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
        """The public key and the private key, in Z85."""
        private = z85.encode(self.derive(role))
        return zmq.curve_public(private), private


@dataclass(frozen=True)
class SecureAddress:
    """A TCP address that only the holders of the keys can use."""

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
