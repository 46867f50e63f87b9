"""The launcher's page store: opened before any rank starts, and written out before they stop."""

import asyncio
import logging
from dataclasses import replace

from launcher.job.job import Job
from runtime.api.client.scheduler_client import SchedulerClient
from runtime.api.errors import ApiError
from runtime.errors import BootError
from runtime.hicache.format import EntryShape
from runtime.hicache.store import TieredStore
from runtime.hicache.tiers.opening import open_host, open_storage
from runtime.hicache.tiers.tier import Tier
from runtime.hicache.work import by_kind
from runtime.observability.store_stats import StoreTier
from runtime.protocol.messages import FlushCache, Pause

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 30


def open_store(job: Job) -> TieredStore | None:
    """Open the page store, if the flags ask for one. A first boot reads all the weights."""
    config, checkpoint = job.config, job.checkpoint
    if not config.has_store:
        return None
    geometry = checkpoint.spec.geometry
    cells = by_kind(job.shapes)
    shapes = {kind: EntryShape.of(kind, cell, geometry) for kind, cell in cells.items()}
    min_bytes = sum(shape.size for shape in shapes.values())
    too_small = f"is below the {min_bytes / 1e9:.3g} GB of the shortest hit; raise it"
    tiers: dict[StoreTier, Tier] = {}
    if config.host_tier_bytes:
        if config.host_tier_bytes < min_bytes:
            logger.warning("--hicache-size %s", too_small)
        tiers["host"] = open_host(config.host_tier_bytes)
    if config.hicache_storage is not None:
        # Opening a store cuts it down to the cap, so this one would empty it.
        if (cap := int(config.hicache_storage_size * 1e9)) < min_bytes:
            raise BootError(f"--hicache-storage-size {too_small}")
        tiers["storage"] = open_storage(config.hicache_storage, cap)
    for tier in tiers.values():
        now = tier.counters()
        used, cap_gb = now.bytes / 1e9, now.capacity_bytes / 1e9
        logger.info("page store in %s: %.3g of %.3g GB in use", tier.name, used, cap_gb)
        if tier.evicted:
            logger.warning(
                "the page store exceeded --hicache-storage-size, so its %d oldest entries were "
                "removed; give all servers that share it the same size",
                tier.evicted,
            )
    # A copy of the job opens the checkpoint again, as new ranks do.
    return TieredStore(lambda: replace(job).store_identity(), shapes, config.page_size, tiers)


async def flush_store(scheduler: SchedulerClient) -> None:
    """Have storage take what is still on its way. The ranks serve nothing afterwards."""
    if "storage" not in scheduler.store_stats().tiers:
        return
    try:
        async with asyncio.timeout(_FLUSH_SECONDS):
            await scheduler.command(Pause("retract"))
            await scheduler.command(FlushCache())
    except TimeoutError:
        logger.warning("the page store's last writes were given up after %d s", _FLUSH_SECONDS)
    except ApiError:
        pass  # the ranks are not up, so nothing is on its way
