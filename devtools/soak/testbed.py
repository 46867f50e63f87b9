"""The soak's server on two nodes, with its link, its store's server and its judge."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import transformers

from devtools.models.oracle import Oracle
from devtools.rigs.cluster import Cluster, two_nodes
from devtools.rigs.network import Hosts
from devtools.rigs.redis_server import RedisServer, redis_server
from devtools.rigs.saboteur import SabotagedServer
from devtools.soak.models import SoakModel
from launcher.config.parser import parse_config
from launcher.job.device_memory import weight_bytes
from launcher.job.resolve import find_job

RATES = "100mbit", "40mbit", "1gbit"
POOL_TOKENS = 4096

# What a node believes that it has free, whatever else the machine does.
_FREE_BYTES = 1 << 30
_FLAGS = f"--pp 2 --max-total-tokens {POOL_TOKENS} --hicache-size 0.004"


@dataclass(frozen=True)
class Testbed:
    """All that the soak's clients and its operator work with."""

    cluster: Cluster
    hosts: Hosts
    store: RedisServer
    oracle: Oracle
    tolerance: float
    tokenizer: Any  # transformers'

    @property
    def server(self) -> SabotagedServer:
        return cast(SabotagedServer, self.cluster.server)

    @property
    def tokens_in_place(self) -> int:
        """For more, the decode layout is parked."""
        found = re.search(r"in place up to ([\d,]+) KV", self.server.log)
        assert found, "the server has so much memory that it never parks"
        return int(found[1].replace(",", ""))


@contextmanager
def open_testbed(
    model: SoakModel, hosts: Hosts, folder: Path, flips_pay: bool = False
) -> Iterator[Testbed]:
    """The nodes' logs are left in `folder`. With `flips_pay`, `auto` ignores what it measures."""

    def make_server(*arguments: Any, **options: Any) -> SabotagedServer:
        server = SabotagedServer(*arguments, **options)
        server.leave_free(_FREE_BYTES)
        if flips_pay:
            server.make_flips_pay()
        return server

    flags = [*_FLAGS.split(), "--dtype", model.dtype, "--speculative-algorithm", model.drafter]
    job = find_job(parse_config(["--model", str(model.served), *flags]))
    memory = max(weight_bytes(job, [rank]) for rank in range(2)) + model.room
    flags += ["--mem-fraction-static", str(memory / _FREE_BYTES)]
    env = {"XDG_CACHE_HOME": str(folder / "cache")}  # so that the costs are measured anew
    oracle = Oracle(model.reference)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.reference)
    with redis_server(prefix=hosts.prefixes[0]) as store:
        flags += ["--hicache-storage", store.url, "--hicache-storage-size", "0.05"]
        with two_nodes(
            model.served, *flags, hosts=hosts, pin=True, env=env, make_server=make_server
        ) as cluster:
            try:
                yield Testbed(cluster, hosts, store, oracle, model.tolerance, tokenizer)
            finally:
                (folder / "node0.log").write_text(cluster.server.log)
                (folder / "node1.log").write_text(cluster.follower_log)
