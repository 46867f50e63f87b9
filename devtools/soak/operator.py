"""What is done to the server during the soak. Nobody asks it to flip."""

import json
import math
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from itertools import cycle

from devtools.rigs.server import Server, wait_until
from devtools.soak.footprint import Footprint
from devtools.soak.testbed import RATES, Testbed
from devtools.soak.timetable import NEIGHBOUR_ROUNDS, NO_RESTARTS

_EVENT_SECONDS = 10.0  # between two changes of the link or the store
_RESTART_SECONDS = 30.0  # so far apart that the longest turn advances between two
_FLIP_SECONDS = 30.0  # for which a kill waits for a flip
_NEIGHBOUR_SECONDS, _NEIGHBOUR_SHARE = 10, 0.05
_RECOVERY_SECONDS = 180.0


class Operator:
    """Changes and cuts the link, kills ranks and the store's server, and lets neighbours in."""

    def __init__(self, testbed: Testbed, seconds: float, over: threading.Event) -> None:
        self.seen: Counter[str] = Counter()
        self.footprint = Footprint(testbed.cluster)
        self._testbed, self._server = testbed, testbed.server
        self._seconds, self._over = seconds, over
        self._rng = random.Random(0)
        self._rates = cycle([*RATES[1:], RATES[0]])
        self._began = time.monotonic()
        self._restarts = 0.0

    def run(self) -> None:
        """One thing at a time, since the ranks take no command while they restart."""
        events = cycle([self._change_rate, self._kill_store, self._change_rate, self._cut_briefly])
        restarts = cycle([self._kill_in_a_flip, self._cut_until_lost, self._kill, self._kill])
        next_event = next_restart = self._began + _EVENT_SECONDS
        while not self._over.wait(1):
            share = (time.monotonic() - self._began) / self._seconds
            self.footprint.measure(share)
            self.assert_no_crash()
            if time.monotonic() >= next_restart and not NO_RESTARTS[0] < share < NO_RESTARTS[1]:
                self._count_pages()
                pids = self._server.pids()
                next(restarts)()
                self._await_restart(pids)
                next_restart = time.monotonic() + _RESTART_SECONDS
            elif time.monotonic() >= next_event:
                next(events)()
                next_event = time.monotonic() + _EVENT_SECONDS

    def admit_neighbours(self) -> None:
        command = [sys.executable, "-m", "devtools.soak.neighbours", self._server.url]
        command += [str(_NEIGHBOUR_SECONDS), str(_NEIGHBOUR_SHARE)]
        # In a short run, all their rounds would leave the others no time.
        rounds = math.ceil(self._seconds / _NEIGHBOUR_SECONDS / 20)
        for share in NEIGHBOUR_ROUNDS[-rounds:]:
            if self._over.wait(self._began + share * self._seconds - time.monotonic()):
                return
            for kind, outcomes in json.loads(subprocess.check_output(command)).items():
                assert kind == "slow regexes" or "500" not in outcomes, f"{kind} got a 500"
                answers = (count for status, count in outcomes.items() if status[0].isdigit())
                self.seen["answers to bad neighbours"] += sum(answers)

    def assert_no_crash(self) -> None:
        assert self._server.metric("restarts_total") == self._restarts, "the ranks crashed"

    def _change_rate(self) -> None:
        self._testbed.hosts.reshaped(next(self._rates))
        self.seen["changes of the link's rate"] += 1

    def _kill_store(self) -> None:
        self._testbed.store.stop()
        self._over.wait(self._rng.uniform(0.1, 3))
        self._testbed.store.start()
        self.seen["kills of the store's server"] += 1

    def _cut_briefly(self) -> None:
        self._testbed.hosts.cut()
        self._over.wait(self._rng.uniform(0.1, 3))
        self._testbed.hosts.restore()
        self.seen["short cuts of the link"] += 1

    def _cut_until_lost(self) -> None:
        self._testbed.hosts.cut()
        wait_until(lambda: self._server.metric("restarts_total") > self._restarts, "the loss", 0.5)
        self._testbed.hosts.restore()
        self.seen["long cuts of the link"] += 1

    def _kill(self) -> None:
        if not self.seen["kills in a flip"]:  # `auto` may make none for minutes
            self._kill_in_a_flip()
            return
        os.kill(self._rng.choice(self._server.pids()), signal.SIGKILL)
        self.seen["kills"] += 1

    def _kill_in_a_flip(self) -> None:
        """Or, if `auto` makes none for a while, in a reply."""
        server, rank = self._server, self._rng.randrange(2)
        deadline = time.monotonic() + _FLIP_SECONDS
        server.order(rank, signal.SIGKILL, "flip")
        wait_until(lambda: server.obeyed or time.monotonic() > deadline, "the deadline")
        self.seen.update({"kills": 1, "kills in a flip": int(server.obeyed)})
        if not server.obeyed:
            server.order(rank, signal.SIGKILL, "decode")
        while not server.obeyed:
            server.generate([30, 40], 200)  # the clients may have ended

    def _await_restart(self, pids: list[int]) -> None:
        server = self._server
        wait_until(
            lambda: set(pids).isdisjoint(server.pids()) and server.health() == 200,
            "the restart",
            0.2,
            _RECOVERY_SECONDS,
        )
        self._restarts += 1

    def _count_pages(self) -> None:
        """Before the restart makes new pools."""
        self._server.post("/pause_generation", mode="retract")
        assert_no_leak(self._server)
        self._server.post("/continue_generation")
        self.seen["counts of the pools"] += 1
        self._over.wait(self._rng.uniform(1, 3))


def assert_no_leak(server: Server) -> None:
    """With no request running, every page and slot is cached or free, and a flush frees all."""
    server.wait_until_idle()
    server.post("/flush_cache")
    for state in "cached", "active", "twin":
        left = server.metric("pool_slots", state=state)
        assert not left, f"{left:.0f} pages and slots are {state} after a flush"
