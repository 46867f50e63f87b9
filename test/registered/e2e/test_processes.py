"""A server's processes stop together, leave nothing behind, and keep their sockets private."""

import os
import pickle
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import httpx
import psutil
import pytest
import zmq

from devtools.rigs.server import Server, free_port, running, wait_until

ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 8000, "ignore_eos": True, "stream": True}


def family(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def node(server):
    for process in family(server):
        with suppress(psutil.Error):
            if "launcher.worker.node" in process.cmdline():
                return process
    return None


def run_folder(server):
    paths = [each.laddr for each in psutil.Process(server.process.pid).net_connections("unix")]
    return next((Path(path).parent for path in paths if path.endswith("/updates")), None)


@contextmanager
def ends_cleanly(server, status):
    """After the block the launcher exits, and nothing that it has now is left."""
    processes, folder = family(server), run_folder(server)
    assert processes
    assert folder.exists()
    segments = set()
    for process in processes:
        with suppress(psutil.Error):  # the tokenizer's process is short-lived
            segments |= {Path(each.path) for each in process.memory_maps() if "/shm/" in each.path}
    yield
    assert server.process.wait(60) == status
    wait_until(
        lambda: not any(map(running, processes)) and not any(map(Path.exists, {folder, *segments})),
        "the processes, sockets and segments to go",
    )
    assert "Traceback" not in server.log


@contextmanager
def paused_stream(server):
    """A stream that cannot end by itself. Gives the lines that are yet to come."""
    server.post("/pause_generation")
    with server.http.stream("POST", "/v1/completions", json=ENDLESS) as stream:
        yield stream.iter_lines()


def signal_and_wait(server, number):
    server.process.send_signal(number)
    wait_until(lambda: "stopping:" in server.log, "the signal to be heard")


def test_sigterm_stops_admitting_and_drains_even_through_a_crash(hybrid, hybrid_oracle):
    with Server(hybrid, "--pp", "2", "--dtype", "float32", "--drain-timeout", "500") as server:
        server.post("/pause_generation")
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(server.generate, [5, 6, 7], 200)
            wait_until(lambda: server.metric("requests_waiting"), "the request")
            signal_and_wait(server, signal.SIGTERM)
            assert server.health() == 503
            refused = server.http.post("/v1/completions", json=ENDLESS)
            assert (refused.status_code, "shutting down" in refused.text) == (503, True)

            os.kill(server.pids()[1], signal.SIGKILL)
            wait_until(lambda: "the ranks are back" in server.log, "the restart")
            with ends_cleanly(server, 0):
                server.post("/continue_generation")
            answer = answer.result()
    assert len(answer.tokens) == 200
    hybrid_oracle.check(answer.prompt, answer.tokens, answer.logprobs)


def test_the_drain_ends_at_its_limit_also_during_a_restart(hybrid):
    with Server(hybrid, "--pp", "2", "--drain-timeout", "0.2") as server:
        before = run_folder(server)
        with paused_stream(server) as lines:
            os.kill(server.pids()[0], signal.SIGKILL)
            wait_until(lambda: run_folder(server) not in (None, before), "the restart to begin")
            with ends_cleanly(server, 0):
                server.process.terminate()
            assert "shutting down" in "".join(lines)
        assert not before.exists()


def test_a_second_ctrl_c_ends_the_drain(hybrid):
    with (
        Server(hybrid, "--pp", "2", "--drain-timeout", "500") as server,
        paused_stream(server) as lines,
    ):
        with ends_cleanly(server, 130):
            signal_and_wait(server, signal.SIGINT)
            assert server.health() == 503
            server.process.send_signal(signal.SIGINT)
        assert "shutting down" in "".join(lines)


def test_no_rank_outlives_a_launcher_that_is_killed(hybrid):
    with Server(hybrid, "--pp", "2") as server:
        assert set(server.pids()) <= {process.pid for process in family(server)}
        with ends_cleanly(server, -signal.SIGKILL):
            server.process.kill()


def test_a_booting_server_holds_its_port_answers_503_and_stops_when_told(hybrid):
    port = str(free_port())
    with Server(hybrid, "--port", port).booting() as server:
        wait_until(lambda: run_folder(server) and node(server), "the ranks to be started")
        node(server).suspend()
        health = httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, timeout=60)
        assert (health.status_code, "starting" in health.text) == (503, True)

        with Server("no/such-model", "--port", port).booting() as second:
            assert second.process.wait(60) == 1
            [line] = second.log.splitlines()
            assert f"cannot listen on 127.0.0.1:{port}" in line
        with ends_cleanly(server, 0):
            server.process.terminate()


def test_every_socket_is_on_loopback_or_in_a_private_folder(smollm):
    folder = run_folder(smollm)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    for process in psutil.Process(smollm.process.pid), *family(smollm):
        for connection in process.net_connections("inet"):
            # The launcher's client for the model hub may keep its connection alive.
            to_hub = process.pid == smollm.process.pid and connection.raddr[1:] == (443,)
            assert to_hub or ip_address(connection.laddr.ip).is_loopback
        for connection in process.net_connections("unix"):
            path = Path(connection.laddr)
            unlinked = path.is_absolute() and not path.parent.exists()
            assert not connection.laddr or path.parent == folder or unlinked


def test_a_pickle_on_a_socket_is_dropped_and_the_server_goes_on(smollm):
    sockets = [run_folder(smollm) / name for name in ("requests", "results", "plans-1", "updates")]
    dropped = smollm.log.count("dropped a malformed frame")
    with zmq.Context() as context:
        for path in sockets:
            with context.socket(zmq.PUSH) as sender:
                sender.connect(f"ipc://{path}")
                sender.send(pickle.dumps({"step": 0}))
    wait_until(
        lambda: smollm.log.count("dropped a malformed frame") == dropped + len(sockets), "the log"
    )
    assert len(smollm.generate([100, 200], 3).tokens) == 3


@pytest.mark.parametrize(
    ("flags", "warned"),
    [("--host 0.0.0.0", True), ("--host 0.0.0.0 --api-key k", False), ("", False)],
)
def test_an_open_address_without_a_key_is_warned_of(flags, warned, tmp_path):
    """The folder holds no model, so nothing is ever served."""
    command = [sys.executable, "-m", "launcher", "--model", str(tmp_path), "--port", "0"]
    log = subprocess.run([*command, *flags.split()], capture_output=True, text=True).stderr
    assert "opening" in log
    assert ("without --api-key" in log) == warned
