"""What the Ray actor of one rank does. The rank is its child, and cannot outlive it."""

import msgspec

from launcher.config.server_config import ServerConfig
from launcher.job.job import Topology
from launcher.job.resolve import find_job
from launcher.placement.allocation import NodeAllocation, PortOffer, channels_of, job_for_ranks
from launcher.placement.identity import Identity, identify


class RayRank:
    """Starts and watches one rank inside a Ray actor.

    Its methods are called in this order, except that `stop` may come at any point.
    """

    def __init__(self, address: str, rank: int) -> None:
        self._address, self._rank = address, rank
        self._allocation: NodeAllocation | None = None

    def identify(self, flags: bytes) -> Identity:
        """Check the flags, which come as JSON so that an actor of another version can read them."""
        self._job = find_job(msgspec.json.decode(flags, type=ServerConfig))
        return identify(self._job)

    def offer(self) -> PortOffer:
        self._allocation = NodeAllocation(self._address, channels_of([self._rank]))
        return self._allocation.offer

    def start(self, topology: Topology, node_module: str) -> None:
        assert self._allocation is not None
        self._allocation.start(job_for_ranks(self._job, topology, [self._rank]), node_module)

    def failure(self) -> str | None:
        return self._allocation.failure() if self._allocation else None

    def stall(self) -> str | None:
        return self._allocation.stall() if self._allocation else None

    def stop(self) -> None:
        if self._allocation is not None:
            self._allocation.stop()
