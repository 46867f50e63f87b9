"""Where a checkpoint's files come from: a folder, or the hub through its cache."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runtime.errors import BootError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_ADAPTER = "adapter_config.json"
_SMALL_FILES = (
    CONFIG,
    _ADAPTER,
    INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


@dataclass(frozen=True)
class Source:
    folder: Path
    repository: str | None  # None for a plain folder

    @classmethod
    def find(cls, model: str) -> "Source":
        """Fetch all but the weights, so that a model we cannot serve is refused before them."""
        path = Path(os.path.expanduser(model))
        if model and path.is_dir():
            source = cls(path.resolve(), None)
        elif path.suffix.lower() == ".gguf":
            raise BootError(f"{model} is a GGUF file, which is not supported; {_USE_SAFETENSORS}")
        elif path.is_file():
            raise BootError(f"{model} is a file; give the folder that holds it and its {CONFIG}")
        elif not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise BootError(f"there is no folder {model!r}; {_GIVE_A_MODEL}")
        else:
            source = cls(download(model, None, _SMALL_FILES), model)
        if (source.folder / _ADAPTER).is_file():  # transformers applies it to the weights beside it
            raise BootError(
                f"{model} holds an adapter, which is not supported; merge it into its base model, "
                f"or if that is done, serve a copy without {_ADAPTER}"
            )
        if not (source.folder / CONFIG).is_file():
            raise source.lacks(CONFIG)
        return source

    def fetch(self, files: Sequence[str]) -> None:
        missing = [name for name in files if not (self.folder / name).is_file()]
        if self.repository and missing:
            # A snapshot's folder is named for its commit, which keeps weights and config together.
            download(self.repository, self.folder.name, missing)

    def lacks(self, what: str) -> BootError:
        """The error for a missing file, which names another format if that is what is there."""
        problem = f"{self.repository or self.folder} has no {what}"
        if not any(self.folder.glob("*.safetensors")):
            for suffix, name in (("gguf", "GGUF"), ("bin", "pickled .bin")):
                if any(self.folder.glob(f"*.{suffix}")):
                    return BootError(f"{problem}, only {name} files; {_USE_SAFETENSORS}")
        return BootError(f"{problem}; {_USE_SAFETENSORS}")


_GIVE_A_MODEL = "give a checkpoint's folder, or a hub name such as Qwen/Qwen3-0.6B"
_USE_SAFETENSORS = "use the model's safetensors checkpoint, as transformers saves it"


def download(repository: str, commit: str | None, files: Sequence[str]) -> Path:
    """The cache answers when the hub cannot be reached."""
    # Imported late: every rank opens the checkpoint by its folder, and has no use for the hub.
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, revision=commit, allow_patterns=list(files)))
    except errors.GatedRepoError:
        raise BootError(
            f"{repository} is gated; accept its terms on the hub, then run `hf auth login`"
        ) from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise BootError(
            f"{repository!r} is neither a folder nor a model on the hub; check the spelling, "
            "or run `hf auth login` if it is private"
        ) from None
    except Exception as error:  # the hub's HTTP client and its error types vary by version
        reason = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise BootError(
            f"{repository!r} is not a folder, and cannot be had from the hub or its cache "
            f"({reason}); check the name, the network and the free disk space"
        ) from error
