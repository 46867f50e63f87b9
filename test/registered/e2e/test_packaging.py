"""Flipserve as pip installs it, away from its checkout."""

import ast
import json
import os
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
from devtools.rigs.network import two_hosts
from devtools.rigs.ray_cluster import QUIET_RAY, two_ray_nodes
from devtools.rigs.server import Server

ROOT = Path(__file__).parents[3]
PACKAGES, ENTRY = ("flipserve", "launcher", "runtime"), "_flipserve_entry"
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
    files = [path for path in found if path.is_file() and "__pycache__" not in path.parts]
    return [*files, root / f"{ENTRY}.py"]


def canonical(name):
    return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, since a build leaves files in it."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in *PACKAGES, "devtools":
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", ".gitignore", f"{ENTRY}.py":
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    run(sys.executable, "-c", build, folder, cwd=checkout)
    (built,) = folder.glob("*.whl")
    return built


def pip_install(home, *arguments):
    command = home / "bin/python", "-m", "pip", "install", "--no-index", "--no-cache-dir"
    return run(*command, *arguments, cwd=home, env=without_pythonpath())


def without_pythonpath():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def install(source, home):
    """Install into a new environment at `home`, and return its site-packages."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    # The folders named here lend their packages, but their own .pth files are not read, one of
    # which leads to the checkout.
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))
    pip_install(home, *LEND, "--no-compile", source)
    return packages


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The `bin` folder of an environment that has the wheel."""
    install(wheel, home := tmp_path_factory.mktemp("venv"))
    return home / "bin"


def shadow(path):
    """Make a user's own module or package, which fails if it is ever run."""
    file = path if path.suffix else path / "__init__.py"
    file.parent.mkdir(exist_ok=True)
    file.write_text("raise SystemExit('the wrong module was run')")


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
        for name in imported - sys.stdlib_module_names - {*PACKAGES, ENTRY}
    }
    assert needed <= declared
    assert set(map(canonical, PROJECT["dependencies"])).isdisjoint({"ray", "redis", "pytest"})


def test_flipserve_holds_the_public_names_and_nothing_else():
    import flipserve
    import launcher

    names = [name for name in vars(flipserve) if not name.startswith("_")]
    assert sorted(names) == flipserve.__all__ == ["ApiError", "BootError", "Engine"]
    assert all(getattr(flipserve, name) is getattr(launcher, name) for name in names)


@pytest.mark.parametrize(
    ("own", "statement"),
    [
        ("runtime", "import flipserve"),
        ("runtime.py", "from launcher import Engine"),
        ("launcher.py", "import flipserve"),
        ("launcher", "from flipserve import Engine"),
    ],
)
def test_an_import_names_the_users_module_that_hides_ours(installed, tmp_path, own, statement):
    shadow(tmp_path / own)
    (script := tmp_path / "script.py").write_text(statement)
    python, env = installed / "python", without_pythonpath()
    for command, options in [
        ([python, script], {"cwd": installed, "env": env}),
        ([python, "-c", statement], {"cwd": tmp_path, "env": env}),
        ([python, "-c", statement], {"cwd": installed, "env": env | {"PYTHONPATH": str(tmp_path)}}),
    ]:
        said = subprocess.run(command, capture_output=True, text=True, **options).stderr
        assert said.splitlines()[-1].startswith(f"ImportError: {tmp_path / own} hides Flipserve's")


def test_a_data_folder_of_that_name_hides_nothing(installed, tmp_path):
    for name in "launcher", "runtime":
        (tmp_path / name).mkdir()
    run(installed / "python", "-c", "import flipserve", cwd=tmp_path, env=without_pythonpath())


def test_the_commands_and_their_children_pass_over_the_users_modules(
    installed, hybrid, tmp_path, monkeypatch
):
    shadow(tmp_path / "runtime")
    shadow(tmp_path / "launcher.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "--card" in run(installed / "flipserve", "plan", "--help").stdout
    program = [str(installed / "launch_server")]
    with Server(hybrid, "--kernel-backend", "reference", program=program) as server:
        # A grammar is compiled in a process of its own.
        reply = server.post("/generate", text="a", sampling_params={"regex": "yes|no"})
        assert reply["text"] in ("yes", "no")


@pytest.mark.soak
def test_rays_actors_pass_over_the_users_modules(installed, hybrid, tmp_path, monkeypatch):
    shadow(tmp_path / "runtime")
    shadow(tmp_path / "launcher.py")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with two_hosts() as hosts, two_ray_nodes(hosts, cpus=(1, 1)) as head:
        monkeypatch.delenv("PYTHONPATH")
        monkeypatch.chdir(tmp_path)
        flags = f"--kernel-backend reference --ray-address {head} --host {hosts.client_address}"
        options = {"prefix": hosts.prefixes[0], "env": QUIET_RAY}
        program = [str(installed / "launch_server")]
        with Server(hybrid, *flags.split(), program=program, **options) as server:
            assert len(server.generate([30, 40, 50], 4).tokens) == 4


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
    source, command, flags, request, hybrid, hybrid_oracle, tmp_path, monkeypatch
):
    packages = install(request.getfixturevalue(source), home := tmp_path / "venv")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(home)
    # The command that the error for a missing extra names.
    assert "satisfied: redis" in pip_install(home, "--dry-run", "flipserve[redis]").stdout
    found = run(home / "bin/python", "-c", "import runtime; print(runtime.__file__)").stdout
    assert Path(found.strip()).is_relative_to(packages)

    program = [str(home / "bin" / command.split()[0]), *command.split()[1:]]
    with Server(hybrid, "--dtype", "float32", *flags.split(), program=program) as server:
        check_answers(hybrid_oracle, [server.generate([30, 40, 50], 8)])
        page = server.http.get("/dashboard").raise_for_status().text
        assert (ROOT / "runtime/api/http/dashboard/main.js").read_text() in page
