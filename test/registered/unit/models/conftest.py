import json
import shutil

import pytest
from huggingface_hub import constants, hf_api

from devtools.model_maker import cached_model
from devtools.rigs.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real client, with an empty cache, talks to this hub and to no other."""
    with MockHub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        yield hub


@pytest.fixture
def model_with(tmp_path):
    """Copies a test model, and sets fields of its config."""

    def copy(name, **fields):
        folder = shutil.copytree(cached_model(name), tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | fields))
        return folder

    return copy
