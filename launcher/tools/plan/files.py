"""Checks the files besides the weights that a boot needs, where the planner can see them."""

from launcher.job.job import Job, with_needed_scales
from launcher.job.planner.model import find_source
from launcher.job.resolve import check_text_files
from launcher.job.token_scorer import check_token_scorer


def check_files(job: Job) -> None:
    """Refuse what a boot would. A config or an index without weights stands for a sound model."""
    config = job.config
    if _has_weights(job) and (source := find_source(config.model, config.revision, tokenizer=True)):
        check_text_files(source.folder, config)
        with_needed_scales(config, job.checkpoint, source)
        if job.scorer_job and _has_weights(job.scorer_job):
            check_token_scorer(config, source.folder)


def _has_weights(job: Job) -> bool:
    return all(tensor.file.suffix == ".safetensors" for tensor in job.checkpoint.tensors.values())
