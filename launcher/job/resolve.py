"""Makes a `Job` of the flags, on the host that is to run it."""

import os
import secrets
import tempfile
from pathlib import Path

from launcher.config.server_config import ServerConfig
from launcher.job.job import Job, as_served, check_context, with_needed_scales
from launcher.job.planner.model import planned_job
from launcher.job.token_scorer import find_token_scorer
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.checkpoint.config import read_spec
from runtime.models.checkpoint.source import CONFIG, CheckpointSource, read_config
from runtime.models.sizes import check_formats
from runtime.tokenizer_export.tekken_template import TEKKEN

# A Unix socket's path holds about a hundred bytes, and ours add forty to the temporary folder's.
_LONGEST_TEMP = 60


def name_run_folder() -> str:
    """Make a path that nobody can guess. The folder exists only while ranks do, which remove it."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_TEMP:
        parent = "/tmp"
    return os.path.join(parent, f"flipserve-{secrets.token_urlsafe(9)}")


def find_job(config: ServerConfig) -> Job:
    """Check the models and the flags, and then fetch weights. The run folder is only named."""
    source = CheckpointSource.find(config.model, revision=config.revision)
    check_context(config, read_spec(source.folder / CONFIG, config.hf_overrides))
    stored = Checkpoint.inspect(source, config.has_draft_head, config.hf_overrides)
    checkpoint = as_served(config, with_needed_scales(config, stored, source))
    check_formats(checkpoint)
    planned_job(config, checkpoint)  # so that the boot refuses all that the planner does
    if source.unfetched(checkpoint.files):  # otherwise these load while the ranks boot
        check_text_files(source.folder, config)
    scorer_folder = find_token_scorer(config, source.folder)
    source.fetch(checkpoint.files)
    folder = str(source.folder.resolve())
    return Job(config, folder, name_run_folder(), scorer_folder=scorer_folder)


def check_text_files(folder: Path, config: ServerConfig) -> None:
    """Refuse a broken tokenizer, chat template or generation config."""
    from runtime.api.chat.tokenizer import Tokenizer
    from runtime.api.sampling import checkpoint_defaults, suppressed_tokens

    checkpoint_defaults(folder)
    suppressed_tokens(folder)
    template = config.chat_template
    # Only the leading node need have the file.
    if template is None or template == TEKKEN or Path(template).expanduser().is_file():
        Tokenizer.load(folder, template, read_config(folder / CONFIG, config.hf_overrides))
