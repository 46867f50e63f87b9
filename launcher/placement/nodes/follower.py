"""The launcher of a node other than 0. It runs ranks when told to, and outlives them."""

import logging
import signal
import time
from contextlib import closing, suppress
from math import inf
from socket import gethostname
from typing import assert_never

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from launcher.config.server_config import ServerConfig, split_address
from launcher.job.job import Job
from launcher.job.resolve import find_job
from launcher.logs import configure_logging
from launcher.placement.allocation import (
    NodeAllocation,
    address_towards,
    channels_of,
    job_for_ranks,
    resolve,
)
from launcher.placement.identity import difference, identify
from launcher.placement.local_ranks import NODE_MODULE, STALL_LOOK_SECONDS, TOKEN_VARIABLE
from launcher.placement.nodes import messages
from launcher.placement.nodes.messages import FromFollower, NodeHello, ToFollower, heartbeats
from runtime.distributed.control.channels import decode
from runtime.distributed.control.curve import ClusterKeys, SecureAddress, tcp_url
from runtime.errors import BootError

logger = logging.getLogger(__name__)

_TICK_MS = 50
_RETRY_SECONDS = 0.2
_CONNECT_MS = 2000
_MAX_REJECTIONS = 3  # in a row: a launcher that dies in mid-exchange causes only one
_REJECTION_SECONDS = 10  # a later end is ZMQ giving up on a node 0 that is only frozen
_FAULT_SECONDS = 10  # for which a node that cannot take part tries to tell node 0 why


def follow(config: ServerConfig, node_module: str = NODE_MODULE) -> None:
    """Run this node until node 0 shuts down, or SIGINT or SIGTERM. Raises BootError if refused."""
    configure_logging(config.log_level)
    follower = _FollowerNode(config, messages.read_keys(), node_module)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        try:
            job = find_job(config)
        except BootError as error:
            follower.report_fault(error)
            raise
        follower.run(job)


class _Connection:
    """One connection to node 0. ZMQ must not replace it unseen, so it never reconnects."""

    def __init__(self, config: ServerConfig, keys: ClusterKeys) -> None:
        assert config.dist_init_addr is not None
        host, port = split_address("--dist-init-addr", config.dist_init_addr)
        leader = resolve(host)
        self.address = address_towards(leader, port)
        self._decoder = msgspec.msgpack.Decoder(ToFollower)
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        options = {zmq.RECONNECT_IVL: -1, zmq.CONNECT_TIMEOUT: _CONNECT_MS, **heartbeats(config)}
        for option, value in options.items():
            self._socket.set(option, value)
        self._events = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        )
        SecureAddress(tcp_url(leader, port), keys).connect(self._socket)

    def outcome(self) -> int:
        """Wait for the key exchange to succeed, to be broken off, or never to begin."""
        return recv_monitor_message(self._events)["event"]

    def send(self, message: FromFollower) -> None:
        with suppress(zmq.Again):  # the connection is gone, as `receive` is about to find
            self._socket.send(msgspec.msgpack.encode(message), zmq.DONTWAIT)

    def receive(self) -> ToFollower | None:
        """Return a message, or None after a moment. Node 0's last one comes before its loss."""
        lost = self._events.poll(0)
        if self._socket.poll(_TICK_MS):
            return decode(self._decoder, self._socket.recv())
        if lost:
            raise ConnectionError
        return None

    def close(self) -> None:
        self._socket.disable_monitor()
        self._context.destroy(linger=0)


class _FollowerNode:
    """Joins node 0, and starts and stops this node's ranks when told to."""

    def __init__(self, config: ServerConfig, keys: ClusterKeys, node_module: str) -> None:
        self._config, self._keys, self._allocation = config, keys, NodeAllocation(node_module)
        self._ranks = messages.ranks_of(config, config.node_rank)
        self._rejections = 0

    def run(self, job: Job) -> None:
        while True:
            logger.info("looking for node 0 at %s", self._config.dist_init_addr)
            try:
                with closing(self._connect()) as connection:
                    connection.send(NodeHello(self._config.node_rank, gethostname(), identify(job)))
                    while self._generation(connection, job):
                        pass
                logger.info("node 0 has shut down")
                return
            except ConnectionError:
                logger.warning("lost node 0, and stopped the ranks of this node")

    def report_fault(self, fault: BootError) -> None:
        deadline = time.monotonic() + _FAULT_SECONDS
        with suppress(BootError, ConnectionError), closing(self._connect(deadline)) as connection:
            connection.send(NodeHello(self._config.node_rank, gethostname(), {}, str(fault)))
            while connection.receive() is None and time.monotonic() < deadline:
                pass

    def _connect(self, deadline: float = inf) -> _Connection:
        while (connection := self._dial()) is None:
            if time.monotonic() > deadline:
                raise ConnectionError
            time.sleep(_RETRY_SECONDS)
        return connection

    def _dial(self) -> _Connection | None:
        try:
            connection = _Connection(self._config, self._keys)
        except (OSError, UnicodeError) as error:  # its name or its route may be yet to come
            logger.debug("cannot reach node 0: %s", error)
            return None
        began = time.monotonic()
        if (outcome := connection.outcome()) == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._rejections = 0
            return connection
        connection.close()
        prompt = time.monotonic() - began < _REJECTION_SECONDS
        rejected = outcome == zmq.EVENT_DISCONNECTED and prompt
        self._rejections = self._rejections + 1 if rejected else 0
        if self._rejections == _MAX_REJECTIONS:
            raise BootError(
                f"node 0 at {self._config.dist_init_addr} breaks off the key exchange; give every "
                f"node the same {TOKEN_VARIABLE}, and check --dist-init-addr"
            )
        return None

    def _generation(self, connection: _Connection, job: Job) -> bool:
        """Serve one generation of ranks, and return whether another may follow."""
        offer = self._allocation.reserve(connection.address, channels_of(self._ranks))
        objection, reported, next_status = None, False, 0.0
        try:
            connection.send(messages.NodeIdle(offer))
            while True:
                match message := connection.receive():
                    case messages.StartRanks():
                        objection = self._start(job, message)
                    case messages.StopRanks():
                        return True
                    case messages.Goodbye():
                        if message.error is not None:
                            raise BootError(message.error)
                        return False
                    case messages.NodePing() | None:
                        pass
                    case _:
                        assert_never(message)
                if not reported and (failure := objection or self._allocation.failure()):
                    reported = True
                    logger.error("%s", failure)
                    connection.send(messages.RanksFailed(failure))
                if time.monotonic() > next_status:
                    next_status = time.monotonic() + STALL_LOOK_SECONDS
                    connection.send(messages.NodeStatus(self._allocation.stall()))
        finally:
            self._allocation.stop()

    def _start(self, job: Job, order: messages.StartRanks) -> str | None:
        """Start the ranks, or return why not if they would load another model than the leader's."""
        try:
            if problem := difference(order.identity, identify(job)):
                return problem
        except BootError as error:
            return str(error)
        logger.info("starting rank %s", ", ".join(map(str, self._ranks)))
        self._allocation.start(job_for_ranks(job, order.topology, self._ranks))
        return None
