"""What the launcher hands to the ranks, and what each derives from it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from launcher.config.server_config import ServerConfig
from launcher.job.layouts import choose_layouts
from runtime.distributed.control.channels import Endpoints, senders_to_rank
from runtime.distributed.control.curve import ClusterKeys, SecureAddress
from runtime.distributed.network import Network
from runtime.errors import BootError
from runtime.hicache.identity import model_identity
from runtime.layout import Layout
from runtime.mem_cache.budget import blocks_per_slab
from runtime.mem_cache.shapes import PoolShape, pool_shapes
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.checkpoint.kv_scales import with_kv_scales
from runtime.models.checkpoint.source import CheckpointSource
from runtime.models.spec import ModelSpec
from runtime.protocol.plan import Phase, Pool


def longest_request(config: ServerConfig, spec: ModelSpec) -> int:
    """Return the most tokens of one request that the flags allow. Memory may allow fewer."""
    context = config.context_length or spec.context_length
    pages = -(-(config.max_total_tokens or context) // config.page_size)
    return min(context, pages * config.page_size)


def check_context(config: ServerConfig, spec: ModelSpec) -> None:
    """Refuse a context beyond the model's positions, or one in which its window would matter."""
    if (config.context_length or 0) > spec.context_length:
        raise BootError(
            f"--context-length {config.context_length:,} is beyond the model's "
            f"{spec.context_length:,} positions; lower it"
        )
    if spec.window and (longest := longest_request(config, spec)) > spec.window:
        raise BootError(
            f"this model's sliding window or attention chunk of {spec.window:,} tokens is not "
            f"supported in a longer context, here {longest:,}; give --context-length {spec.window}"
        )


@dataclass(frozen=True)
class BootHistory:
    """What the ranks of a restart must know of the server's earlier boots."""

    context: int = 0  # the context length that requests were admitted under
    flips_given_up: str | None = None  # why, and the remedy, if two layouts ran out of memory


@dataclass(frozen=True)
class Topology:
    """The hosts, addresses and ports of one generation of ranks in a cluster."""

    hosts: tuple[int, ...]  # of each rank; a host's ranks are consecutive
    names: tuple[str, ...]  # of each host, for errors
    addresses: tuple[str, ...]  # of each host
    folders: tuple[str, ...]  # of each host
    urls: dict[str, str]  # of the channels that cross a network, by name
    store_port: int
    secret: bytes = field(repr=False)  # new for each generation, which shuts the last one out
    history: BootHistory = BootHistory()


@dataclass(frozen=True)
class Job:
    """A config and its model's files, from which every process derives the same layouts."""

    config: ServerConfig
    model_folder: str
    run_folder: str  # private to the user; holds the sockets
    topology: Topology | None = None  # None on one host
    only: tuple[int, ...] = ()  # in a cluster, the ranks to start; they are of one host
    scorer_folder: str | None = None  # of sparse prefill's draft model
    headless: bool = False  # the job of such a model, which gives no logits
    history: BootHistory = BootHistory()

    def check(self) -> None:
        """Raise what can be known to be wrong without starting a rank."""
        check_context(self.config, self.checkpoint.spec)
        windowed = any(mixer.reach for mixer, _ in self.checkpoint.spec.layers)
        if windowed and self.config.sparse_prefill_draft is not None:
            raise BootError(
                "--sparse-prefill-draft does not work with sliding windows, which would reach "
                "across the gaps; leave it out"
            )
        choose_layouts(self.config, self.checkpoint.spec.geometry)

    def weighted(self, rank_weights: tuple[float, ...] | None) -> "Job":
        return replace(self, config=replace(self.config, rank_weights=rank_weights))

    @property
    def is_large(self) -> bool:
        """With under 64 MiB of weights on a rank, a step's time is overhead, whatever its size."""
        return self.checkpoint.weight_bytes >= (64 << 20) * self.config.ranks

    @cached_property
    def without_flips(self) -> "Job":
        """The same job in its prefill layout alone."""
        return replace(self, config=self.config.without_flips())

    @cached_property
    def checkpoint(self) -> Checkpoint:
        config = self.config
        stored = Checkpoint.open(self.model_folder, config.has_draft_head, config.hf_overrides)
        stored = stored.headless() if self.headless else stored
        return as_served(config, with_needed_scales(config, stored))

    @cached_property
    def scorer_job(self) -> "Job | None":
        """The job of sparse prefill's token scorer. Its one layout has the prefill layout's shape,
        which suits the links, and its activations are the served model's."""
        if self.scorer_folder is None:
            return None
        config = ServerConfig(
            model=self.scorer_folder,
            dtype=self.config.cache_dtype(self.checkpoint.dtype),
            kernel_backend=self.config.kernel_backend,
            pp=self.config.pp,
            tp=self.config.tp,
            rank_weights=self.config.rank_weights,
            flip_policy="off",
        )
        return Job(config, self.scorer_folder, self.run_folder, headless=True)

    @property
    def max_scored_tokens(self) -> int:
        """The length of the longest prompt that the token scorer reads."""
        assert self.scorer_job is not None
        pooled = self.config.max_total_tokens or self.context_length
        own = self.scorer_job.checkpoint.spec.window or self.scorer_job.context_length
        return min(own, self.context_length, pooled)

    @cached_property
    def layouts(self) -> dict[Phase, Layout]:
        return choose_layouts(self.config, self.checkpoint.spec.geometry)

    @cached_property
    def shapes(self) -> dict[Pool, PoolShape]:
        config = self.config
        named = {"auto": config.cache_dtype(self.checkpoint.dtype), "fp8": "float8_e4m3fn"}
        kv_dtype = named.get(config.kv_cache_dtype, config.kv_cache_dtype)
        # Without the cache there are no anchors to set memory aside for.
        anchor_dtype = "float32" if config.disable_radix_cache else config.anchor_dtype
        return pool_shapes(self.checkpoint.spec, config.page_size, kv_dtype, anchor_dtype)

    @cached_property
    def blocks_per_slab(self) -> dict[Pool, int]:
        return blocks_per_slab(self.shapes, self.layouts.values())

    def store_identity(self) -> bytes:
        """Hash the model for the page store's keys. It may read all the weights."""
        config, checkpoint = self.config, self.checkpoint
        return model_identity(
            checkpoint,
            shapes=self.shapes,
            cache_dtype=config.cache_dtype(checkpoint.dtype),
            weight_dtype=config.weight_dtype(checkpoint.dtype),
            page_size=config.page_size,
        )

    @property
    def context_length(self) -> int:
        """The context that the flags or the model ask for. The pools may turn out to hold less."""
        return self.config.context_length or self.checkpoint.spec.context_length

    @property
    def chunk_size(self) -> int:
        size = self.config.chunked_prefill_size
        return self.context_length if size < 0 else min(size, self.context_length)

    @property
    def endpoints(self) -> Endpoints:
        if self.topology is None:
            return Endpoints(Path(self.run_folder))
        keys, config = ClusterKeys(self.topology.secret), self.config
        secured = {
            name: SecureAddress(url, keys, senders_to_rank(name, config.ranks, config.has_store))
            for name, url in self.topology.urls.items()
        }
        return Endpoints(Path(self.run_folder), secured)

    @property
    def own_ranks(self) -> tuple[int, ...]:
        return self.only or tuple(range(self.config.ranks))

    def network(self, rank: int) -> Network | None:
        if (topology := self.topology) is None or len(topology.names) == 1:
            return None
        return Network(
            topology.hosts,
            topology.addresses[topology.hosts[rank]],
            topology.addresses[0],
            topology.store_port,
            self.config.cache_dtype(self.checkpoint.dtype),
            # The transport's peers show this to each other, so it must not lead to the keys.
            ClusterKeys(topology.secret).derive("tensors").hex(),
        )


def with_needed_scales(
    config: ServerConfig, stored: Checkpoint, source: CheckpointSource | None = None
) -> Checkpoint:
    """Add the checkpoint's KV scales if the cache's format uses them, and refuse unsound ones."""
    return with_kv_scales(stored, source) if config.kv_cache_dtype == "fp8" else stored


def as_served(config: ServerConfig, stored: Checkpoint) -> Checkpoint:
    """Settle the dtype, apply --quantization, and drop windows that hide nothing."""
    if config.quantization == "w8a8_int8" and config.cache_dtype(stored.dtype) == "float32":
        raise BootError(
            "--quantization w8a8_int8 rounds activations to int8, which a dtype of float32 rules "
            "out; give --dtype bfloat16, or use --quantization int8"
        )
    if stored.spec.overflows_float16 and config.cache_dtype(stored.dtype) == "float16":
        if config.dtype != "auto":
            raise BootError(
                "--dtype float16 cannot hold this model's activations; give --dtype bfloat16"
            )
        stored = replace(stored, as_dtype="bfloat16")
    spec = stored.spec.within(longest_request(config, stored.spec))
    return replace(stored, spec=spec).quantised(config.quantization)
