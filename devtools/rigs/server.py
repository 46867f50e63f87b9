"""Runs `launch_server` as a user would, for tests and benchmarks."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_BOOT_SECONDS = 400
_SETTLE_SECONDS = 60


@dataclass(frozen=True)
class Answer:
    """A server's reply to one prompt, as token ids and their logprobs."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int


def wait_until(
    condition: Callable[[], object],
    what: str,
    every: float = 0.01,
    seconds: float = _SETTLE_SECONDS,
) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(every)


def running(process: psutil.Process) -> bool:
    """A zombie has ended, whether or not anybody reaps it."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _body(prompt: list[int], count: int, sampling: dict[str, Any] | None) -> dict[str, Any]:
    params = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True, **(sampling or {})}
    return {"input_ids": prompt, "sampling_params": params, "return_logprob": True}


def _answer(prompt: list[int], reply: dict[str, Any]) -> Answer:
    meta = reply["meta_info"]
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    return Answer(prompt, reply["output_ids"], logprobs, meta["cached_tokens"])


class Server:
    """Runs `launch_server` on a free loopback port for the length of a `with` block."""

    def __init__(
        self,
        model: str | Path,
        *flags: str,
        prefix: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        module: str = "launcher",
        program: Sequence[str] = (),
    ) -> None:
        """Runs `<prefix> <program>`, by default `python -m <module>`, with `env` added to the
        environment."""
        self.model = str(model)
        self.program = program or [sys.executable, "-m", module]
        self._command = [*prefix, *self.program, "--model", self.model, "--port", "0", *flags]
        self.env = {**os.environ, **(env or {})}

    def __enter__(self) -> Self:
        self._start()
        deadline = time.monotonic() + _BOOT_SECONDS
        while not (ready := re.search(r"ready at (\S+)\n", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                log_text = self.log
                self._stop()
                raise RuntimeError(f"the server did not boot:\n{log_text}")
            time.sleep(0.05)
        self.url = ready[1]
        # An idle connection is given up well before the server closes it under a new request.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self.http = httpx.Client(base_url=self.url, timeout=500, limits=limits, trust_env=False)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            print(self.log[-4000:], file=sys.stderr)
        self.http.close()
        self._stop()

    @contextmanager
    def booting(self) -> Iterator[Self]:
        """Like `with`, but without the wait: there is a `process` and a `log`, and no `http`."""
        self._start()
        try:
            yield self
        finally:
            self._stop()

    @property
    def log(self) -> str:
        return self._log.read_text()

    def get(self, route: str) -> Any:
        return self.http.get(route).raise_for_status().json()

    def post(self, route: str, **body: Any) -> Any:
        response = self.http.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def generate(
        self, prompt: list[int], count: int, sampling: dict[str, Any] | None = None, **body: Any
    ) -> Answer:
        """Exactly `count` tokens, greedy unless `sampling` says otherwise."""
        return _answer(prompt, self.post("/generate", **_body(prompt, count, sampling), **body))

    def stream(
        self, prompt: list[int], count: int, sampling: dict[str, Any] | None = None, **body: Any
    ) -> Generator[Answer, None, None]:
        """Like `generate`, with the answer so far at each event."""
        body |= _body(prompt, count, sampling) | {"stream": True}
        with closing(self.events("/generate", body)) as events:
            for event in events:
                yield _answer(prompt, event)

    def events(self, route: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        """The JSON events of a streamed reply, none of which may be an error."""
        with self.http.stream("POST", route, json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    assert "error" not in event and event.get("type") != "error", event
                    yield event

    def health(self) -> int:
        return self.http.get("/health").status_code

    def pids(self) -> list[int]:
        """By rank."""
        return [rank["pid"] for rank in self.get("/server_info")["ranks"]]

    def metric(self, name: str, **labels: str) -> float:
        """The sum over the series of `flipserve_<name>` that have these labels."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"flipserve_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no metric {name} with {labels}"
        return sum(values)

    def wait_until_idle(self) -> None:
        """Until no page or slot is active."""
        wait_until(lambda: not self.metric("pool_slots", state="active"), "idle pools")

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self.env)

    def _stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(_SETTLE_SECONDS)
        finally:
            self.process.kill()
            self._folder.cleanup()
