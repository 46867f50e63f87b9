"""What the Ray actor of one rank does. The rank is its child, and cannot outlive it."""

import msgspec

from launcher.config.server_config import ServerConfig
from launcher.job.job import Topology
from launcher.job.resolve import find_job
from launcher.placement.allocation import NodeAllocation, PortOffer, channels_of, job_for_ranks
from launcher.placement.identity import Identity, identify


class RayRank(NodeAllocation):
    """Starts and watches one rank inside a Ray actor. The launcher calls `identify`, `offer` and
    `launch` in that order, and `stop` at any point."""

    def __init__(self, address: str, rank: int, node_module: str) -> None:
        super().__init__(node_module)
        self._address, self._rank = address, rank

    def identify(self, flags: bytes) -> Identity:
        """Check the flags, which come as JSON so that an actor of another version can read them."""
        self._job = find_job(msgspec.json.decode(flags, type=ServerConfig))
        return identify(self._job)

    def offer(self) -> PortOffer:
        return self.reserve(self._address, channels_of([self._rank]))

    def launch(self, topology: Topology) -> None:
        self.start(job_for_ranks(self._job, topology, [self._rank]))
