"""Many faults at random moments, under streaming load, lose no request and change no answer."""

import os
import random
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from devtools.rigs.cluster import two_nodes
from devtools.rigs.load import check_answers, random_prompts
from devtools.rigs.network import two_hosts
from devtools.rigs.saboteur import SabotagedServer
from devtools.rigs.server import wait_until

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

KILLS = 50
CUTS = 6
WATCHDOG = 4
CLIENTS = 4
TOKENS = 60
FLAGS = "--pp", "2", "--flip-policy", "strict", "--dtype", "float32"
FLAGS += "--watchdog-timeout", str(WATCHDOG)


class Load:
    """Clients that each stream one greedy answer after another."""

    def __init__(self, server):
        self.server = server
        self.answers = []
        self.token_times = []
        self.followed_times = []  # of the tokens that another of the same stream has followed
        self.clients = []
        self.over = threading.Event()

    def run_client(self, number):
        rng = random.Random(number)
        [shared] = random_prompts("shared", [48])
        prompts = random_prompts(number, [rng.randrange(1, 200) for _ in range(6)])
        while not self.over.is_set():
            prompt = rng.choice([[], shared]) + rng.choice(prompts)
            previous = 0
            for answer in self.server.stream(prompt, TOKENS):  # noqa: B007
                self.followed_times.append(previous)
                self.token_times.append(previous := time.monotonic())
            assert len(answer.tokens) == TOKENS
            self.answers.append(answer)

    def next_token(self, after):
        """Returns once a stream has had two: without such progress, faults fail a request."""

        def arrived():
            for client in self.clients:
                assert not client.done(), client.result()
            return max(self.followed_times, default=0) > after

        wait_until(arrived, "two tokens of one stream")
        return min(moment for moment in self.token_times if moment > after)

    def first_token_of_new_ranks(self):
        """Tokens of the old ones may still be on their way when the fault is made."""
        wait_until(lambda: self.server.health() == 503, "/health to fail")
        unhealthy_at = time.monotonic()

        def healthy():
            nonlocal unhealthy_at
            asked_at = time.monotonic()
            if self.server.health() == 200:
                return True
            unhealthy_at = asked_at
            return False

        wait_until(healthy, "the restart", every=0.05)
        return self.next_token(unhealthy_at)


@contextmanager
def streaming_load(server, oracle):
    load = Load(server)
    with ThreadPoolExecutor(CLIENTS) as pool:
        load.clients = [pool.submit(load.run_client, number) for number in range(CLIENTS)]
        try:
            load.next_token(0)
            yield load
        except BaseException:
            server.process.kill()  # or the clients might wait for ever
            raise
        finally:
            load.over.set()
    for client in load.clients:
        client.result()
    check_answers(oracle, load.answers)
    server.wait_until_idle()
    assert server.metric("resume_refusals_total") == 0
    print(f"\n{len(load.answers)} answers checked, {server.metric('restarts_total'):.0f} restarts")


def report(what, seconds):
    print(
        f"{what} to the next token, over {len(seconds)}: "
        f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s"
    )


def test_kills_at_random_moments(hybrid, hybrid_oracle):
    rng, pauses = random.Random(0), []
    with SabotagedServer(hybrid, *FLAGS) as server:
        with streaming_load(server, hybrid_oracle) as load:
            for kill in range(KILLS):
                time.sleep(rng.uniform(0, 0.8))
                rank = rng.randrange(2)
                if kill % 4 == 1:
                    server.order(rank, signal.SIGKILL, "flip")
                    wait_until(lambda: server.obeyed, "a flip", every=0.001)
                else:
                    os.kill(server.pids()[rank], signal.SIGKILL)
                killed_at = time.monotonic()
                pauses.append(load.first_token_of_new_ranks() - killed_at)
        assert server.metric("restarts_total") >= KILLS
    report("from a kill", pauses)


def test_a_link_that_drops_and_returns(hybrid, hybrid_oracle):
    rng, after_short, after_long = random.Random(0), [], []
    with two_hosts() as hosts:
        if not hosts.isolated:
            pytest.skip("cutting a link needs network namespaces")
        with (
            two_nodes(hybrid, *FLAGS, hosts=hosts) as cluster,
            streaming_load(cluster.server, hybrid_oracle) as load,
        ):
            for cut in range(CUTS):
                time.sleep(rng.uniform(0.2, 1))
                hosts.cut()
                if cut % 2:
                    wait_until(lambda: cluster.server.health() == 503, "the watchdog")
                    time.sleep(rng.uniform(1, WATCHDOG))
                else:
                    time.sleep(rng.uniform(0.1, 0.3) * WATCHDOG)
                hosts.restore()
                restored_at = time.monotonic()
                pause = load.next_token(restored_at) - restored_at
                (after_long if cut % 2 else after_short).append(pause)
    report("from the end of a cut shorter than the watchdog", after_short)
    report("from the end of a cut longer than the watchdog", after_long)
