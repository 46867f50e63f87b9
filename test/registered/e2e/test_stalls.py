"""/health fails while a process stands still, long before the watchdog, and nothing is lost."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from devtools.rigs.cluster import two_nodes
from devtools.rigs.load import check_answers
from devtools.rigs.network import two_hosts
from devtools.rigs.ray_cluster import QUIET_RAY, two_ray_nodes
from devtools.rigs.saboteur import SLOW, SLOW_SECONDS, SabotagedServer
from devtools.rigs.server import Server, wait_until

FLAGS = "--pp", "2", "--flip-policy", "strict", "--dtype", "float32"
PROMISED_SECONDS = 15


@pytest.fixture(scope="module")
def server(hybrid):
    with SabotagedServer(hybrid, *FLAGS) as server:
        yield server


def ranks(server):
    return list(map(psutil.Process, server.pids()))


@contextmanager
def stopped(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def assert_unhealthy_during(fault, server, oracle, cause):
    with ThreadPoolExecutor(1) as pool:
        with fault:
            began = time.monotonic()
            answer = pool.submit(server.generate, [5, 6, 7], 8)
            wait_until(lambda: server.health() == 503, "/health to fail", 0.1, PROMISED_SECONDS)
            print(f"{cause}: 503 after {time.monotonic() - began:.1f} s")
            assert cause in server.http.get("/health").text
            assert server.metric("ready") == 0
        wait_until(lambda: server.health() == 200, "/health to recover", 0.1, PROMISED_SECONDS)
        check_answers(oracle, [answer.result()])
    assert server.metric("restarts_total") == 0
    assert cause in server.log


def assert_each_rank_is_missed(server, oracle):
    for number, rank in enumerate(ranks(server)):
        cause = f"rank {number} (pid {rank.pid}) is stopped"
        assert_unhealthy_during(stopped(rank), server, oracle, cause)


def test_a_stopped_rank_fails_health_until_it_goes_on(server, hybrid_oracle):
    assert_each_rank_is_missed(server, hybrid_oracle)


@pytest.mark.soak
def test_a_rank_that_is_stopped_with_its_parent_fails_health(server, hybrid_oracle):
    rank = ranks(server)[1]
    assert_unhealthy_during(stopped(rank.parent(), rank), server, hybrid_oracle, "is stopped")


@pytest.mark.soak
def test_a_slow_step_is_healthy(server):
    began = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.generate, [5, 6, 7], 2, rid=SLOW)
        while not answer.done():
            assert server.health() == 200
            time.sleep(0.1)
    assert len(answer.result().tokens) == 2
    assert time.monotonic() - began > SLOW_SECONDS > PROMISED_SECONDS


def test_sigterm_to_every_process_drains_with_the_same_ranks(server, hybrid_oracle):
    """As systemd and Slurm stop a service. It ends the module's server, so it comes last."""
    stream = server.stream([5, 6, 7], 300)
    next(stream)
    launcher = psutil.Process(server.process.pid)
    for process in launcher, *launcher.children(recursive=True):
        process.send_signal(signal.SIGTERM)
    *_, answer = stream
    assert len(answer.tokens) == 300
    check_answers(hybrid_oracle, [answer])
    assert server.process.wait(60) == 0
    assert "restarting" not in server.log


@pytest.mark.soak
def test_on_two_nodes(hybrid, hybrid_oracle):
    with two_hosts() as hosts, two_nodes(hybrid, *FLAGS, hosts=hosts) as cluster:
        assert_each_rank_is_missed(cluster.server, hybrid_oracle)
        follower = psutil.Process(cluster.follower.pid)
        whole_node = stopped(follower, *follower.children(recursive=True))
        assert_unhealthy_during(whole_node, cluster.server, hybrid_oracle, "has been silent")


@pytest.mark.soak
def test_under_ray(hybrid, hybrid_oracle):
    with two_hosts() as hosts, two_ray_nodes(hosts, cpus=(1, 1)) as head:
        flags = *FLAGS, "--ray-address", head, "--host", hosts.client_address
        with Server(hybrid, *flags, prefix=hosts.prefixes[0], env=QUIET_RAY) as server:
            assert_each_rank_is_missed(server, hybrid_oracle)
            rank = ranks(server)[1]
            with_its_actor = stopped(rank, *rank.parents()[:2])
            assert_unhealthy_during(with_its_actor, server, hybrid_oracle, "has been silent")
