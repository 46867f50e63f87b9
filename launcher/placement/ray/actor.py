"""The Ray actor of one rank. The rank is its child, and cannot outlive it."""

import msgspec

from launcher.config.server_config import ServerConfig
from launcher.job.job import Wiring
from launcher.job.resolve import find_job
from launcher.placement.identity import Identity, identify
from launcher.placement.share import Offer, Share, channels_of, wired


class RankActor:
    """Its methods are called in this order, except that `stop` may come at any point."""

    _share: Share | None = None

    def identify(self, flags: bytes) -> Identity:
        """The flags come as JSON, which an actor of another version can still read."""
        self._job = find_job(msgspec.json.decode(flags, type=ServerConfig))
        return identify(self._job)

    def offer(self, address: str, rank: int) -> Offer:
        self._rank = rank
        self._share = Share(address, channels_of([rank]))
        return self._share.offer

    def start(self, wiring: Wiring, node_module: str) -> None:
        assert self._share is not None
        self._share.start(wired(self._job, wiring, [self._rank]), node_module)

    def failure(self) -> str | None:
        return self._share.failure() if self._share else None

    def stall(self) -> str | None:
        return self._share.stall() if self._share else None

    def stop(self) -> None:
        if self._share is not None:
            self._share.stop()
