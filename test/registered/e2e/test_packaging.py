"""Flipserve as pip installs it, away from its checkout."""

import ast
import json
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from devtools.rigs.load import check_answers
from devtools.rigs.server import Server

ROOT = Path(__file__).parents[3]
PACKAGES = "launcher", "runtime"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Nothing is downloaded: the build and the installed copy use this environment's packages.
LEND = "--no-deps", "--no-build-isolation", "--ignore-installed"
# Each comes with a dependency, at the version that this one needs.
BROUGHT = {"llvmlite": "numba", "starlette": "fastapi", "triton": "torch"}
SLOW_IMPORTS = {"torch", "numba", "transformers", "fastapi", "huggingface_hub", "ray", "triton"}

ASK_FOR_HELP = """
import contextlib, json, sys
from launcher.cli import launch_server, main
calls = [(run, [flag]) for run in (launch_server, main) for flag in ("--help", "--version")]
calls += [(main, [each, "--help"]) for each in ("serve", "plan", "bench", "verify", "store")]
for run, arguments in calls:
    try:
        run(arguments)
    except SystemExit as stop:
        assert stop.code == 0
    else:
        raise AssertionError(arguments)
json.dump(list(sys.modules), sys.stderr)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def sources(root):
    found = (path for package in PACKAGES for path in (root / package).rglob("*"))
    return [path for path in found if path.is_file() and "__pycache__" not in path.parts]


def canonical(name):
    return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")


@pytest.fixture
def checkout(tmp_path):
    """A copy, since a build leaves files in it."""
    copy = tmp_path / "checkout"
    for name in *PACKAGES, "devtools":
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def wheel(checkout, tmp_path):
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    run(sys.executable, "-c", build, tmp_path, cwd=checkout)
    (built,) = tmp_path.glob("*.whl")
    return built


@pytest.fixture
def repository(checkout):
    if not shutil.which("git"):
        pytest.skip("git is not on PATH")
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], [*author, "commit", "-m", "All of it"]:
        run("git", *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


def test_the_wheel_holds_every_file_of_the_product_and_nothing_else(wheel, checkout):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {str(path.relative_to(checkout)) for path in sources(checkout)}


def test_all_that_the_product_imports_is_a_dependency_or_in_a_users_extra():
    extras = PROJECT["optional-dependencies"]
    declared = set(map(canonical, [*PROJECT["dependencies"], *extras["ray"], *extras["redis"]]))
    imported = set()
    for path in (each for each in sources(ROOT) if each.suffix == ".py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {each.name.partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    needed = {
        BROUGHT.get(name) or canonical(providers.get(name, [name])[0])
        for name in imported - sys.stdlib_module_names - set(PACKAGES)
    }
    assert needed <= declared
    assert set(map(canonical, PROJECT["dependencies"])).isdisjoint({"ray", "redis", "pytest"})


def test_help_and_version_import_nothing_that_is_slow():
    done = run(sys.executable, "-c", ASK_FOR_HELP, cwd=ROOT)
    assert done.stdout.splitlines().count(PROJECT["version"]) == 2
    assert SLOW_IMPORTS & set(json.loads(done.stderr)) == set()


@pytest.mark.soak
@pytest.mark.parametrize(
    ("source", "command", "flags"),
    [
        ("wheel", "launch_server", "--pp 2 --flip-policy strict"),
        ("repository", "flipserve serve", "--kernel-backend reference"),  # compiles nothing
    ],
)
def test_an_installed_copy_serves_with_its_dashboard(
    source, command, flags, request, checkout, hybrid, hybrid_oracle, tmp_path, monkeypatch
):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    # The folders named here lend their packages, but their own .pth files are not read, one of
    # which leads to the checkout.
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(home)
    install = home / "bin/python", "-m", "pip", "install", "--no-index", "--no-cache-dir"
    run(*install, *LEND, request.getfixturevalue(source))
    shutil.rmtree(checkout)
    # The command that the error for a missing extra names.
    assert "satisfied: redis" in run(*install, "--dry-run", "flipserve[redis]").stdout
    found = run(home / "bin/python", "-c", "import runtime; print(runtime.__file__)").stdout
    assert Path(found.strip()).is_relative_to(packages)

    program = [str(home / "bin" / command.split()[0]), *command.split()[1:]]
    with Server(hybrid, "--dtype", "float32", *flags.split(), program=program) as server:
        check_answers(hybrid_oracle, [server.generate([30, 40, 50], 8)])
        page = server.http.get("/dashboard").raise_for_status().text
        assert (ROOT / "runtime/api/http/dashboard/main.js").read_text() in page
