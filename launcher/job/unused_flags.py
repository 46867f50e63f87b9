"""Flags that are valid, but have nothing to act on with this model or layout.

They get a warning and not an error, so that one script can serve many models on any number of
ranks. A flag that could never act without another is refused by `ServerConfig`.
"""

from collections.abc import Iterator

from launcher.config.server_config import ServerConfig, flag_name
from launcher.job.job import Job


def unused_flags(job: Job) -> Iterator[str]:
    config, causes = job.config, {}
    if config.nnodes == 1:
        causes["dist_init_addr"] = "--nnodes is 1, so all ranks run on this host"
    if config.ranks == 1:
        causes["rank_weights"] = "there is one rank"
    if config.disable_radix_cache:
        causes["anchor_dtype"] = "--disable-radix-cache leaves no anchors"
    if "state" not in job.shapes:
        dense = "the model has no recurrent state"
        causes |= {"anchor_dtype": dense, "max_mamba_cache_size": dense}
    if len(job.layouts) == 1:
        causes["flip_weights"] = "there is one layout, so nothing flips"
        if not config.policy.one_layout:
            causes["flip_policy"] = "--pp equals --decode-pp, so there is one layout"
    for name, cause in causes.items():
        if getattr(config, name) != getattr(ServerConfig, name):
            yield f"{flag_name(name)} does nothing: {cause}"
