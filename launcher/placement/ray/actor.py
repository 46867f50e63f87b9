"""The Ray actor of one rank. The rank is its child, and cannot outlive it."""

import msgspec

from launcher.config.server_config import ServerConfig
from launcher.job.job import Topology
from launcher.job.resolve import find_job
from launcher.placement.allocation import NodeAllocation, PortOffer, channels_of, job_for_ranks
from launcher.placement.identity import Identity, identify


class RankActor:
    """Its methods are called in this order, except that `stop` may come at any point."""

    _share: NodeAllocation | None = None

    def identify(self, flags: bytes) -> Identity:
        """The flags come as JSON, which an actor of another version can still read."""
        self._job = find_job(msgspec.json.decode(flags, type=ServerConfig))
        return identify(self._job)

    def offer(self, address: str, rank: int) -> PortOffer:
        self._rank = rank
        self._share = NodeAllocation(address, channels_of([rank]))
        return self._share.offer

    def start(self, topology: Topology, node_module: str) -> None:
        assert self._share is not None
        self._share.start(job_for_ranks(self._job, topology, [self._rank]), node_module)

    def failure(self) -> str | None:
        return self._share.failure() if self._share else None

    def stall(self) -> str | None:
        return self._share.stall() if self._share else None

    def stop(self) -> None:
        if self._share is not None:
            self._share.stop()
