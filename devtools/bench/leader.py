"""The leader's own time per step: python -m devtools.bench.leader"""

from itertools import count
from random import Random
from statistics import fmean, median
from time import thread_time

from devtools.simulator.cluster import LOGGER
from devtools.simulator.servers import make_settings
from runtime.observability.markers import MarkerLog
from runtime.protocol.messages import SubmitRequest
from runtime.protocol.plan import Forward, Sample, StepPlan, StepResult
from runtime.scheduler.leader import Leader
from runtime.scheduler.settings import SchedulerSettings

_PAGE = 16
_PROMPT = 8 * _PAGE
_STEPS, _TURN = 400, 40
_SAMPLE = Sample([1], [-1.0])


class Driver:
    """Drives a leader, answering for two ranks that accept every plan."""

    def __init__(self, leader: Leader) -> None:
        self.leader = leader
        self._plans: list[StepPlan] = []
        self._keys = count()
        self._rng = Random(0)

    def submit(self, prompt_tokens: int, max_new_tokens: int) -> None:
        key, prompt = next(self._keys), list(self._rng.randbytes(prompt_tokens))
        self.leader.receive(SubmitRequest(key, str(key), prompt, max_new_tokens))

    def step(self) -> float | None:
        """Plan, commit the oldest step and report. Returns the leader's seconds; None if idle."""
        leader, began = self.leader, thread_time()
        while plan := leader.schedule(0.0):
            self._plans.append(plan)
        planning = thread_time() - began
        if not self._plans:
            return None
        plan = self._plans.pop(0)
        rows = [row for op in plan.operations if isinstance(op, Forward) for row in op.rows]
        samples = [_SAMPLE for row in rows if row.output_index is not None]
        results = StepResult(plan.step, 0, [], samples), StepResult(plan.step, 1, [])
        began = thread_time()
        for result in results:
            leader.commit(result)
        leader.take_update()
        return planning + thread_time() - began


def _settings(running: int, pages: int) -> SchedulerSettings:
    return make_settings(
        "ggga",
        pages=pages,
        slots=4 * running + pages // 64,
        page_size=_PAGE,
        state_tokens=768,
        chunk_size=8192,
        max_running=running,
    )


def decoding(running: int, cached: int, steps: int = _STEPS) -> Driver:
    """Steady decode on a hybrid with full pools, so that each new page evicts a cached one."""
    active = running * (_PROMPT // _PAGE + 1)
    # Admission wants a spare page per request, and the replies must fit without preemption.
    pages = active + max(cached, running * (steps // _PAGE + 3))
    driver = Driver(Leader(_settings(running, pages), MarkerLog(LOGGER)))
    leader = driver.leader
    while not leader.cache_manager.cache.evictions["kv"]:
        driver.submit(64 * _PAGE, 1)
        while driver.step() is not None:
            pass
    for number in range(running):  # of different lengths, so that each step meets page edges
        driver.submit(_PROMPT + number % _PAGE, steps + _PAGE)
    while len(leader.requests.decoding) < running:
        driver.step()
    return driver


def report() -> None:
    """The cases take turns, a few steps at a time, so that the machine's noise hits all alike."""
    cases = [(running, 100_000) for running in (16, 64, 256, 1024)] + [(256, 1_000)]
    drivers = [decoding(running, cached) for running, cached in cases]
    before = [driver.leader.stats() for driver in drivers]
    seconds: list[list[float]] = [[] for _ in drivers]
    for _ in range(_STEPS // _TURN):
        for driver, times in zip(drivers, seconds, strict=True):
            times += [driver.step() or 0.0 for _ in range(_TURN)]

    print("leader time per decode step: plan + commit + update, hybrid model, pools full")
    print("running  cached pages  evictions/step  median µs  mean µs  mean µs/request")
    for driver, start, times in zip(drivers, before, seconds, strict=True):
        end = driver.leader.stats()
        assert end.running == start.running and not end.preemptions
        evictions = (end.evictions["kv"] - start.evictions["kv"]) / _STEPS
        print(
            f"{end.running:7}  {start.pools['kv'][1]:12,}  {evictions:14.1f}  "
            f"{median(times) * 1e6:9.0f}  {fmean(times) * 1e6:7.0f}  "
            f"{fmean(times) * 1e6 / end.running:15.2f}"
        )

    print("the step that admits a burst of unrelated prompts")
    for running in 64, 256, 1024:
        driver = Driver(Leader(_settings(running, 16 * running), MarkerLog(LOGGER)))
        for _ in range(running):
            driver.submit(_PROMPT, 1)
        each = (driver.step() or 0.0) / running
        print(f"{running:7} arrivals: {each * 1e6:.0f} µs each")


if __name__ == "__main__":
    report()
