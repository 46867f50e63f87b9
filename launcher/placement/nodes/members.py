"""The leading launcher's list of the other launchers: who may join, and who is still there."""

import logging
import time
from dataclasses import dataclass, field

import msgspec
import zmq

from launcher.config.server_config import ServerConfig
from launcher.placement.allocation import SILENT, STALL_SECONDS, PortOffer, silence_seconds
from launcher.placement.identity import Identity, difference
from launcher.placement.nodes import messages
from launcher.placement.nodes.messages import Goodbye, NodeHello, NodeStatus, ToFollower
from runtime.distributed.control.channels import decode
from runtime.distributed.control.curve import SecureAddress
from runtime.distributed.control.listener import CurveListener

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 0.2
_FAREWELL_MS = 1000
_HANG_UP_SECONDS, _HANG_UP_TICK_MS = 5, 50


@dataclass
class JoinedNode:
    """Node 0's record of another node: its connection, its ports and its latest status."""

    peer: bytes  # ZMQ's name for its connection
    node_rank: int
    name: str
    since: float
    offer: PortOffer | None = None  # while it is idle
    failure: str | None = None
    status: NodeStatus = field(default_factory=lambda: NodeStatus(None))  # the latest
    heard_at: float = field(default_factory=time.monotonic)

    def stall(self) -> str | None:
        return SILENT if time.monotonic() > self.heard_at + STALL_SECONDS else self.status.stall


class NodeRegistry:
    """Admits the other nodes at node 0, exchanges messages with them, and notices who leaves."""

    def __init__(self, config: ServerConfig, address: SecureAddress) -> None:
        self._nodes = config.nnodes
        self._silence = silence_seconds(config.watchdog_timeout)
        self._listener = CurveListener(
            zmq.ROUTER, address, {zmq.ROUTER_MANDATORY: 1, **messages.heartbeats(config)}
        )
        self._decoder = msgspec.msgpack.Decoder(messages.FromFollower)
        self._malformed = 0
        self._probed = 0.0
        # Oldest first. A second claim to a node's number stays only as long as a silence lasts.
        self._members: dict[bytes, JoinedNode] = {}

    @property
    def dropped(self) -> int:
        return self._listener.strangers + self._malformed

    def by_node(self) -> dict[int, JoinedNode]:
        return {member.node_rank: member for member in reversed(self._members.values())}

    def listen(self, identity: Identity) -> list[str]:
        """Handle the messages that have come, and return why nodes were refused."""
        refusals = []
        while self._listener.socket.poll(0):
            peer, frame, *_ = self._listener.socket.recv_multipart()
            message, member = decode(self._decoder, frame), self._members.get(peer)
            if message is None:
                self._malformed += 1
            elif isinstance(message, NodeHello):
                refusals += self._greet(peer, message, identity)
            elif isinstance(message, messages.NodeIdle) and member is not None:
                member.offer, member.failure = message.offer, None
            elif isinstance(message, messages.RanksFailed) and member is not None:
                member.failure = message.reason
            elif isinstance(message, NodeStatus) and member is not None:
                member.status, member.heard_at = message, time.monotonic()
        if time.monotonic() > self._probed + _PROBE_SECONDS:
            refusals += self._probe()
        return refusals

    def tell(self, member: JoinedNode, message: ToFollower) -> None:
        if not self._send(member.peer, message) and member.peer in self._members:
            del self._members[member.peer]
            member.failure = (
                f"its launcher has ended or was silent for {self._silence:g} s; check that node "
                "and the network to it"
            )
            logger.warning("%s has left", member.name)

    def close(self, error: str | None) -> None:
        for member in self._members.values():
            self._send(member.peer, Goodbye(error))
        # Closing on what a node has sent meanwhile resets the connection, and the farewell may
        # be lost with it. So the nodes hang up first.
        peers, deadline = list(self._members), time.monotonic() + _HANG_UP_SECONDS
        while peers and time.monotonic() < deadline:
            if self._listener.socket.poll(_HANG_UP_TICK_MS):
                self._listener.socket.recv_multipart()
            peers = [peer for peer in peers if self._send(peer, messages.NodePing())]
        self._listener.close(_FAREWELL_MS)

    def _greet(self, peer: bytes, hello: NodeHello, identity: Identity) -> list[str]:
        member = JoinedNode(
            peer, hello.node_rank, f"node {hello.node_rank} ({hello.host})", time.monotonic()
        )
        if problem := hello.fault or difference(identity, hello.identity):
            return [self._refuse(member, problem)]
        if hello.node_rank not in range(1, self._nodes):
            return [self._refuse(member, f"give it a --node-rank from 1 to {self._nodes - 1}")]
        self._members[peer] = member
        logger.info("%s has joined", member.name)
        return []

    def _probe(self) -> list[str]:
        self._probed = time.monotonic()
        for member in list(self._members.values()):
            self.tell(member, messages.NodePing())
        # A node that returns can be ahead of the end of its own last connection, but not by this.
        holders, overdue = self.by_node(), self._probed - 1.5 * self._silence
        return [
            self._refuse(each, f"{holders[each.node_rank].name} has that --node-rank; use another")
            for each in list(self._members.values())
            if holders[each.node_rank] is not each and each.since < overdue
        ]

    def _refuse(self, member: JoinedNode, problem: str) -> str:
        refusal = f"{member.name} cannot join: {problem}"
        self._members.pop(member.peer, None)
        self._send(member.peer, Goodbye(refusal))
        return refusal

    def _send(self, peer: bytes, message: ToFollower) -> bool:
        """Return whether it was sent. A peer with 1,000 unread messages counts as gone."""
        try:
            self._listener.socket.send_multipart(
                [peer, msgspec.msgpack.encode(message)], zmq.DONTWAIT
            )
        except zmq.ZMQError:
            return False
        return True
