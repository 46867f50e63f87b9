"""A real Prometheus, with the config of `deploy/`, for tests."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

from devtools.rigs.server import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"


class Prometheus:
    """A client of a running Prometheus."""

    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def api(self, route: str, **params: str) -> Any:
        response = self._http.get(f"/api/v1/{route}", params=params)
        assert response.status_code == 200, response.text
        return response.json()["data"]

    def values(self, query: str) -> list[float]:
        return [float(each["value"][1]) for each in self.api("query", query=query)["result"]]


@contextmanager
def scraping(url: str) -> Iterator[Prometheus]:
    """Yields after the first scrape. Only the target and the intervals differ from `deploy/`."""
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [url.removeprefix("http://")]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prometheus.yml").write_text(yaml.safe_dump(config))
        for rules in config["rule_files"]:
            shutil.copy(DEPLOY / rules, folder)
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command += ["--web.listen-address=127.0.0.1:0", "--log.level=warn"]
        with subprocess.Popen(command, cwd=folder) as process:
            try:
                wait_until(lambda: _port(process), "Prometheus's port", 0.05)
                address = f"http://127.0.0.1:{_port(process)}"
                with httpx.Client(base_url=address, timeout=60, trust_env=False) as http:
                    wait_until(lambda: http.get("/-/ready").is_success, "Prometheus", 0.05)
                    prometheus = Prometheus(http)
                    wait_until(lambda: prometheus.values("up == 1"), "the first scrape", 0.1)
                    yield prometheus
            finally:
                process.kill()


def _port(process: subprocess.Popen[bytes]) -> int | None:
    assert process.poll() is None, "Prometheus has exited; its log is on stderr"
    sockets = psutil.Process(process.pid).net_connections()
    return next((each.laddr[1] for each in sockets if each.laddr and not each.raddr), None)
