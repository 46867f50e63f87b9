"""A server on two hosts, started by two launchers or by Ray, answers as one on a single host."""

import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from devtools.rigs.cluster import two_nodes
from devtools.rigs.load import ask_together, check_answers, random_prompts
from devtools.rigs.network import two_hosts
from devtools.rigs.ray_cluster import QUIET_RAY, two_ray_nodes
from devtools.rigs.saboteur import SabotagedServer
from devtools.rigs.server import Server, running, wait_until
from launcher.placement.local_ranks import TOKEN_VARIABLE

FLAGS = (
    *("--pp", "3", "--flip-policy", "strict", "--dtype", "float32"),
    *("--chunked-prefill-size", "24", "--max-total-tokens", "4096", "--watchdog-timeout", "6"),
)

KNOCK = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2]))).send(b'hi')"
BABBLE = """
import sys, zmq
from launcher.placement.nodes.messages import read_keys
from runtime.distributed.control.curve import SecureAddress
with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
    SecureAddress(sys.argv[1], read_keys()).connect(socket)
    socket.linger = -1
    socket.send(b"no message of ours")
"""


def eventually(condition, what):
    wait_until(condition, what, every=0.02, seconds=120)


def ranks(server):
    return list(map(psutil.Process, server.pids()))


def opened(process, kind):
    """From the process's own namespace, which psutil would not look into."""
    links = set()
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            links.add(os.readlink(descriptor))
    rows = map(str.split, Path(f"/proc/{process.pid}/net/{kind}").read_text().splitlines()[1:])
    return [row for row in rows if f"socket:[{row[6 if kind == 'unix' else 9]}]" in links]


def listening_ports(process):
    return [int(row[1].partition(":")[2], 16) for row in opened(process, "tcp") if row[3] == "0A"]


def shared_memory(process):
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/dev/shm/" in line}


def run_folder(process):
    folders = (Path(row[7]).parent for row in opened(process, "unix") if row[7:])
    return next(folder for folder in folders if folder.name.startswith("flipserve-"))


def assert_no_rank_listens(server):
    assert [listening_ports(rank) for rank in ranks(server)] == [[]] * 3


def assert_right_across_flips(server, oracle):
    before = server.metric("flip_bytes_total", kind="gdn")
    check_answers(oracle, ask_together(server, random_prompts("cluster", [1, 23, 25, 130]), 12))
    assert server.metric("flip_bytes_total", kind="gdn") > before
    for phase in "pp", "tp":
        assert server.metric("computed_tokens_total", phase=phase) > 0
    assert server.metric("resume_refusals_total") == 0


def assert_survives(server, oracle, accident):
    """An answer that is under way is completed by the next generation of ranks."""
    old, restarts = ranks(server), server.metric("restarts_total")
    decoded = server.metric("computed_tokens_total", kind="decode")
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.generate, *random_prompts(restarts, [40]), 300)
        eventually(
            lambda: server.metric("computed_tokens_total", kind="decode") > decoded, "a token"
        )
        accident()
        check_answers(oracle, [answer.result()])
    assert len(answer.result().tokens) == 300
    assert server.metric("restarts_total") > restarts
    assert not any(map(running, old))


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture(scope="class")
def cluster(hybrid, hosts):
    with two_nodes(hybrid, *FLAGS, hosts=hosts, pin=True) as cluster:
        yield cluster


@pytest.fixture(scope="class")
def head(hosts):
    with two_ray_nodes(hosts, cpus=(1, 2)) as head:
        yield head


@pytest.fixture(scope="class")
def server(hybrid, hosts, head):
    flags = *FLAGS, "--ray-address", head, "--host", hosts.client_address
    with Server(hybrid, *flags, prefix=hosts.prefixes[0], env=QUIET_RAY) as server:
        yield server


class TestTwoLaunchers:
    def test_answers_are_right_across_flips(self, cluster, hybrid_oracle):
        assert_right_across_flips(cluster.server, hybrid_oracle)
        first, second, third = ranks(cluster.server)
        assert third in psutil.Process(cluster.follower.pid).children(recursive=True)
        assert shared_memory(first) & shared_memory(second)
        assert not shared_memory(first) & shared_memory(third)

    def test_the_token_is_shown_nowhere(self, cluster):
        shown = [cluster.server.log, cluster.follower_log, cluster.server.get("/server_info")]
        shown += [(rank.cmdline(), rank.environ()) for rank in ranks(cluster.server)]
        assert cluster.env[TOKEN_VARIABLE] not in str(shown)

    def test_only_node_0s_launcher_listens(self, cluster):
        assert_no_rank_listens(cluster.server)
        assert listening_ports(psutil.Process(cluster.follower.pid)) == []
        ports = listening_ports(psutil.Process(cluster.server.process.pid))
        assert sorted(ports) == sorted([cluster.port, cluster.server.http.base_url.port])

    def test_strangers_and_malformed_frames_are_counted(self, cluster, hosts):
        server, visits = cluster.server, [[KNOCK, hosts.addresses[0], str(cluster.port)]]
        visits.append([BABBLE, f"tcp://{hosts.addresses[0]}:{cluster.port}"])
        assert server.metric("dropped_frames_total") == 0
        for visit in visits:
            command = [*hosts.prefixes[1], sys.executable, "-c", *visit]
            subprocess.run(command, env={**os.environ, **cluster.env}, check=True, timeout=60)
        eventually(lambda: server.metric("dropped_frames_total") == len(visits), "drops")
        assert len(server.generate([30, 40], 3).tokens) == 3

    def test_a_wrong_token_or_flag_is_refused_and_the_server_goes_on(self, cluster):
        def refusal(env, *flags):
            command, env = [*cluster.follower.args, *flags], {**os.environ, **env}
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
            assert done.returncode == 1
            return done.stderr.splitlines()[-1]

        dropped = cluster.server.metric("dropped_frames_total")
        assert f"the same {TOKEN_VARIABLE}" in refusal({TOKEN_VARIABLE: "not the cluster's token"})
        assert cluster.server.metric("dropped_frames_total") > dropped
        said = "--page-size is 8 there but 16"
        assert said in refusal(cluster.env, "--page-size", "8")
        assert said in cluster.server.log
        assert len(cluster.server.generate([30, 40], 3).tokens) == 3
        assert cluster.server.metric("restarts_total") == 0

    def test_a_killed_remote_rank_loses_no_request(self, cluster, hybrid_oracle):
        remote = ranks(cluster.server)[2]
        assert_survives(cluster.server, hybrid_oracle, remote.kill)
        assert re.search(rf"node 1 \S+: rank 2 \(pid {remote.pid}\) was killed", cluster.server.log)

    def test_a_killed_launcher_leaves_nothing_and_can_rejoin(self, cluster, hybrid_oracle):
        remote = ranks(cluster.server)[2]

        def replace_launcher():
            remote.suspend()  # which keeps it from seeing that its launcher is gone
            cluster.follower.kill()
            cluster.follower.wait()
            eventually(lambda: not running(remote), "the remote rank to end")
            cluster.start_follower()

        assert_survives(cluster.server, hybrid_oracle, replace_launcher)

    @pytest.mark.soak
    def test_a_link_that_drops_and_returns_loses_no_request(self, cluster, hosts, hybrid_oracle):
        if not hosts.isolated:
            pytest.skip("network namespaces need root and ip")
        remote, logged = ranks(cluster.server)[2], len(cluster.server.log)

        def pull_the_cable():
            hosts.cut()
            try:
                eventually(lambda: not running(remote), "the remote rank to end")
                eventually(lambda: "has left" in cluster.server.log[logged:], "the node to leave")
            finally:
                hosts.restore()

        assert_survives(cluster.server, hybrid_oracle, pull_the_cable)

    def test_a_clean_shutdown_ends_both_launchers(self, cluster):
        everyone = ranks(cluster.server)
        folder = run_folder(everyone[0])
        cluster.server.process.terminate()
        assert (cluster.server.process.wait(60), cluster.follower.wait(60)) == (0, 0)
        assert not any(map(running, everyone)) and not folder.exists()


@pytest.mark.soak
def test_a_death_while_pages_leave_behind_a_prefill_changes_no_answer(hybrid, hosts, hybrid_oracle):
    with two_nodes(hybrid, *FLAGS, hosts=hosts, make_server=SabotagedServer) as cluster:
        server = cluster.server
        for restarts, rank in enumerate([2, 0], 1):  # one of each host
            server.order(rank, signal.SIGKILL, "behind")
            first = server.generate(*random_prompts(("behind", rank), [400]), 12)
            assert server.obeyed and server.metric("restarts_total") == restarts
            second = server.generate(first.prompt + first.tokens, 12)
            check_answers(hybrid_oracle, [first, second])
            assert second.cached_tokens >= 400
        assert server.metric("resume_refusals_total") == 0


@pytest.mark.soak
def test_the_preflight_names_the_node_that_lacks_shared_memory(hybrid, hosts):
    if not (hosts.isolated and shutil.which("unshare") and shutil.which("mount")):
        pytest.skip("namespaces need root, ip, unshare and mount")
    shrink = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"',
    ]
    cramped = replace(hosts, prefixes=(hosts.prefixes[0], [*hosts.prefixes[1], *shrink, "sh"]))
    with pytest.raises(RuntimeError) as refusal, two_nodes(hybrid, "--pp", "4", hosts=cramped):
        pass
    assert re.search(r"error: node 1 \S+: cannot reserve .* shared memory", str(refusal.value))
    assert "of weights" not in str(refusal.value)


class TestRay:
    """The launcher's node has room for one rank, so the other node leads, with two."""

    @pytest.mark.soak
    def test_too_few_resources_are_named(self, hybrid, hosts, head):
        flags = f"--model {hybrid} --port 0 --pp 2 --tp 2 --ray-address {head}".split()
        command = [*hosts.prefixes[0], sys.executable, "-m", "launcher", *flags]
        env = {**os.environ, **QUIET_RAY}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 1
        said = "needs one CPU for each of 4 rank(s), but Ray's 2 node(s) have 3 CPU(s)"
        assert said in done.stderr.splitlines()[-1]

    def test_answers_are_right_across_flips(self, server, hybrid_oracle):
        assert_right_across_flips(server, hybrid_oracle)
        first, second, third = ranks(server)
        assert_no_rank_listens(server)
        assert first.nice() == psutil.Process().nice()
        assert shared_memory(first) & shared_memory(second)
        assert not shared_memory(first) & shared_memory(third)

    @pytest.mark.soak
    def test_a_killed_remote_rank_loses_no_request(self, server, hybrid_oracle):
        """The cluster has no room for a second group, so the first must have been given back."""
        remote = ranks(server)[1]
        assert_survives(server, hybrid_oracle, remote.kill)
        assert re.search(rf"Ray node .*: rank 1 \(pid {remote.pid}\) was killed", server.log)

    def test_no_actor_or_rank_outlives_the_launcher(self, server):
        everyone = ranks(server)
        folder = run_folder(everyone[1])
        everyone += [parent for rank in everyone for parent in rank.parents()[:2]]
        server.process.send_signal(signal.SIGKILL)
        eventually(lambda: not any(map(running, everyone)) and not folder.exists(), "all to go")
