"""transformers is asked for a tokenizer once, and again whenever its answer may differ."""

import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest

from runtime.files import cache_folder, write_cached
from runtime.tokenizer_export import export_tokenizer


@pytest.fixture
def folder(hybrid, tmp_path):
    return shutil.copytree(hybrid, tmp_path / "model")


@pytest.fixture
def program(folder, tmp_path, monkeypatch):
    """Stands in for transformers, whose import takes seconds, and exports the template."""

    def run(command, **_):
        template = (command[-1] / "chat_template.jinja").read_bytes().hex().encode()
        text = b'{"definition": "", "template": "%s", "named_tokens": {}, "eos": 1}' % template
        return subprocess.CompletedProcess(command, 0, text)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(subprocess, "run", spy := Mock(side_effect=run))
    return spy


def test_the_same_files_are_exported_once_wherever_they_lie(folder, hybrid, program):
    (folder / "model.safetensors").write_text("other weights")
    assert export_tokenizer(folder) == export_tokenizer(hybrid)
    assert program.call_count == 1


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "config.json", "merges.txt", "additional_chat_templates/a.jinja"]
)
def test_a_changed_or_new_file_is_exported_anew(folder, program, name):
    export_tokenizer(folder)
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("{}")
    export_tokenizer(folder)
    assert program.call_count == 2


def test_another_release_of_transformers_is_asked_anew(folder, program, monkeypatch):
    export_tokenizer(folder)
    monkeypatch.setattr("runtime.tokenizer_export.version", lambda _: "99")
    export_tokenizer(folder)
    assert program.call_count == 2


def test_an_export_by_an_earlier_release_is_not_reused(folder, program, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        (tmp_path / "program.py").write_text("an earlier release's")
        earlier.setattr("runtime.tokenizer_export._PROGRAM", tmp_path / "program.py")
        export_tokenizer(folder)
    export_tokenizer(folder)
    assert program.call_count == 2


def test_a_damaged_entry_is_not_believed(folder, program):
    exported = export_tokenizer(folder)
    (entry,) = cache_folder("tokenizers").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b'"eos": 1', b'"eos": 2'))
    assert export_tokenizer(folder) == exported


def test_an_export_during_which_a_file_changed_is_not_remembered(folder, hybrid, program):
    run = program.side_effect

    def edit_and_run(command, **options):
        (folder / "chat_template.jinja").write_text("edited")
        return run(command, **options)

    program.side_effect = edit_and_run
    assert export_tokenizer(folder) != export_tokenizer(hybrid)


def test_a_user_without_a_home_is_served_without_the_cache(folder, program, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(Path, "home", Mock(side_effect=RuntimeError))
    assert export_tokenizer(folder) == export_tokenizer(folder)
    assert program.call_count == 2


def test_a_folder_of_the_cache_is_bounded(tmp_path):
    for name in "abcde":
        write_cached(tmp_path / name, b"", max_files=3)
    assert len(list(tmp_path.iterdir())) == 3
