"""A placement that is slow or broken neither blocks the event loop nor ends the launcher."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partialmethod
from unittest.mock import Mock

import psutil
import pytest

from launcher import Engine
from launcher.config.server_config import ServerConfig
from launcher.job.job import Job
from launcher.placement.local import LocalPlacement
from launcher.placement.local_ranks import LocalRanks
from launcher.serve import engine_thread as background
from launcher.serve.supervisor import Supervisor
from runtime.api.client.scheduler_client import SchedulerClient
from runtime.errors import BootError


@pytest.fixture
def job(tmp_path):
    return Job(ServerConfig("model", device="cpu"), "", str(tmp_path / "run"))


@pytest.fixture
def local(job, tmp_path, monkeypatch):
    (tmp_path / "idle_node.py").write_text("import sys\nsys.stdin.read()\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    placement = LocalPlacement(job, "idle_node")
    placement.allocation.start(job)
    return placement


def test_ranks_that_die_are_reaped_without_a_word(local, caplog):
    pid = local.allocation._ranks._node.pid
    asyncio.run(local.stop())
    assert not psutil.pid_exists(pid)
    assert not caplog.records


def test_a_process_that_outlives_sigkill_is_named_and_blocks_nothing(local, monkeypatch, caplog):
    pid = local.allocation._ranks._node.pid
    monkeypatch.setattr(psutil.Process, "status", lambda _: psutil.STATUS_DISK_SLEEP)
    monkeypatch.setattr(LocalRanks, "stop", partialmethod(LocalRanks.stop, patience=0.3))
    asyncio.run(local.stop())
    [record] = caplog.records
    assert f"pid {pid} " in record.message
    assert record.thread != threading.get_ident()


def test_a_host_that_cannot_start_ranks_fails_the_boot_with_a_line(job, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "launcher.placement.local.name_run_folder", lambda: str(tmp_path / "gone/run")
    )

    async def supervise():
        supervisor = Supervisor(LocalPlacement(job, "idle_node"), SchedulerClient(lambda: 0))
        try:
            await supervisor.run()
        finally:
            await supervisor.stop()

    with pytest.raises(BootError, match=r"could not be started \(.*No such file.*\); check"):
        asyncio.run(supervise())


def test_a_dropped_engine_is_not_closed_under_its_running_ranks(monkeypatch):
    running, closed = [], []

    @contextmanager
    def open_placement(_):
        try:
            yield Mock()
        finally:
            closed.append(True)

    async def run(self, placement, store, ready):
        running.append(self)
        ready.set_result(Mock())
        await self._stop.wait()

    monkeypatch.setattr(background, "open_placement", open_placement)
    monkeypatch.setattr(background, "open_store", lambda _: None)
    monkeypatch.setattr(background.EngineThread, "_run", run)
    Engine("model")
    gc.collect()
    assert not closed
    running[0].close()
    assert closed


def test_rays_errors_fail_only_the_boot_and_its_calls_run_off_the_loop(job, monkeypatch):
    module = pytest.importorskip("launcher.placement.ray.placement")
    ray, threads = Mock(), []

    def nodes():
        threads.append(threading.get_ident())
        return [{"NodeID": "a", "Alive": True, "Resources": {"CPU": 64}}]

    ray.nodes = nodes
    ray.util.placement_group_table.return_value = {"bundles_to_node_id": {0: ""}}  # node lost
    ray.util.remove_placement_group.side_effect = [ConnectionError("the head is away"), None]
    monkeypatch.setattr(module, "ray", ray)
    placement = module.RayPlacement(job, "launcher.worker.node")
    for _ in range(2):
        with pytest.raises(BootError, match=r"a call to Ray failed \(KeyError"):
            asyncio.run(placement.start(None, 0))
        if not ray.util.remove_placement_group.called:
            asyncio.run(placement.stop())
    assert ray.util.remove_placement_group.call_count == 2, "a failed removal is tried again"
    assert threads
    assert threading.get_ident() not in threads


def test_any_thread_can_join_ray(monkeypatch):
    module = pytest.importorskip("launcher.placement.ray.placement")
    monkeypatch.setattr(module, "ray", ray := Mock())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(module._connect, ServerConfig("model", ray_address="auto")).result()
    ray.init.assert_called_once()


@pytest.mark.parametrize("draft", ["small", "owner/on-the-hub", None])
def test_rays_actors_are_given_folders_as_absolute_paths(draft, tmp_path, monkeypatch):
    module = pytest.importorskip("launcher.placement.ray.placement")
    monkeypatch.chdir(tmp_path)
    for name in "large", "small":
        (tmp_path / name).mkdir()
    monkeypatch.setattr(module, "find_job", find := Mock(side_effect=BootError("far enough")))
    config = ServerConfig("large", sparse_prefill_draft=draft)
    with (
        pytest.raises(BootError, match="far enough"),
        module.open_ray(config, "launcher.worker.node"),
    ):
        pass
    (given,) = find.call_args.args
    assert given.model == str(tmp_path / "large")
    assert given.sparse_prefill_draft == (str(tmp_path / draft) if draft == "small" else draft)
