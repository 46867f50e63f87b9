"""A job for a model of which only config.json is at hand."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from launcher.config import ServerConfig
from launcher.job import Job
from runtime.errors import BootError
from runtime.models.checkpoint import Checkpoint
from runtime.models.fields import read_json
from runtime.models.source import CONFIG, Source, download

_STORED = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclass(frozen=True, kw_only=True)
class PlannedJob(Job):
    """Sizing and layouts treat it as they would the server's own."""

    described: Checkpoint

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self.described

    @cached_property
    def skimmer(self) -> Job | None:
        if (skimmer := super().skimmer) is None:
            return None
        return planned_job(skimmer.config, _describe_skimmer(skimmer.config.model))


def planned_job(config: ServerConfig, checkpoint: Checkpoint | None = None) -> Job:
    """`checkpoint` is that of another job with the same model and flags for it."""
    if checkpoint is None:
        described = describe_checkpoint(config.model, config.has_draft_head)
        checkpoint = described.quantised(config.quantization)
    job = PlannedJob(
        config,
        str(checkpoint.path),
        "",
        skimmer_folder=config.sparse_prefill_draft,
        described=checkpoint,
    )
    job.check()
    return job


def describe_checkpoint(model: str, draft_head: bool = False) -> Checkpoint:
    """The tensors that the config calls for, in its dtype, or in bfloat16 if it names none."""
    path = _find_config(model)
    config = read_json(path)
    sections = config.get("text_config"), config
    names = (
        section.get(key)
        for section in sections
        if isinstance(section, dict)
        for key in ("dtype", "torch_dtype")
    )
    name = str(next(filter(None, names), "bfloat16"))
    if name not in _STORED:
        raise BootError(f"{path}: dtype {name!r} is not supported; use one of {', '.join(_STORED)}")
    return Checkpoint.describe(path, _STORED[name], draft_head)


@lru_cache(maxsize=1)  # every choice of layouts asks
def _describe_skimmer(model: str) -> Checkpoint:
    return describe_checkpoint(model).headless()


def _find_config(model: str) -> Path:
    path = Path(model).expanduser()
    if path.suffix == ".json" or path.name == CONFIG:
        return path
    if path.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        return Source.find(model).folder / CONFIG
    return download(model, None, [CONFIG]) / CONFIG
