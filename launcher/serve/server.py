"""The launcher's own process: it serves HTTP while the ranks are supervised, and drains to stop."""

import asyncio
import ipaddress
import logging
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from launcher.config.server_config import ServerConfig
from launcher.logs import configure_logging
from launcher.placement.interface import Placement
from launcher.placement.local_ranks import NODE_MODULE
from launcher.placement.opening import open_placement
from launcher.serve.connections import connection_limit, raise_file_limit
from launcher.serve.http_server import HttpServer, listen
from launcher.serve.page_store import flush_store, open_store
from launcher.serve.readiness import when_ready
from launcher.serve.signals import StopRequests, ignore_signals, stop_on_signal
from launcher.serve.supervisor import Supervisor, first
from runtime.api.client.scheduler_client import SchedulerClient
from runtime.api.http.app import create_app
from runtime.api.http.response_log import UNKNOWN_ROUTE
from runtime.errors import BootError
from runtime.heap import share_one_heap, trim_heap
from runtime.hicache.store import TieredStore
from runtime.hicache.tiers.opening import storage_backend

logger = logging.getLogger(__name__)

# For clients to be sent their errors, once the server has stopped working.
_FAREWELL_SECONDS = 3.0
# After each system call, the loop waits this long for a busy thread to give up the interpreter.
_SWITCH_SECONDS = 0.0005
_TRIM_SECONDS = 10.0
_SHUTTING_DOWN = "it is shutting down; send the request to another server"


def serve(config: ServerConfig, node_module: str = NODE_MODULE) -> None:
    """Serve until SIGINT or SIGTERM; a second SIGINT raises KeyboardInterrupt. Raises BootError if
    the server cannot start or go on."""
    configure_logging(config.log_level)
    raise_file_limit()
    share_one_heap()
    sys.setswitchinterval(_SWITCH_SECONDS)
    stop = StopRequests()
    with stop_on_signal(), listen(config.host, config.port) as listener:
        address = listener.getsockname()[0]
        if config.api_key is None and not ipaddress.ip_address(address).is_loopback:
            logger.warning(
                "listening on %s without --api-key: whoever reaches the port can use the server",
                address,
            )
        if config.hicache_storage is not None:  # a bad one must not cost a download
            storage_backend(config.hicache_storage, cap=0)
        logger.info("opening %s", config.model)
        with open_placement(config, node_module) as placement:
            store = open_store(placement.job)
            try:
                asyncio.run(_run(placement, store, listener, stop))
            finally:
                ignore_signals()
    if stop.hurried.is_set():
        raise KeyboardInterrupt


async def _run(
    placement: Placement, store: TieredStore | None, listener: socket.socket, stop: StopRequests
) -> None:
    stop.listen()
    config = placement.job.config
    logger.info("starting %d rank(s)", config.ranks)
    scheduler = SchedulerClient(lambda: placement.dropped, store, config.log_requests)
    places = config.running_limit + config.max_queued_requests
    http = HttpServer(listener, connection_limit(config.ranks, places))
    supervisor = Supervisor(placement, scheduler, store)
    supervising = asyncio.create_task(supervisor.run())
    reason, deadline = _SHUTTING_DOWN, time.monotonic()
    try:
        await first(
            asyncio.shield(supervising),
            _serve_when_ready(supervisor, http),
            _trim_for_ever(),
            stop.asked.wait(),
        )
        deadline = time.monotonic() + config.drain_timeout
        await _drain(scheduler, supervising, stop, config.drain_timeout)
        await first(flush_store(scheduler), stop.hurried.wait())
    except BootError as error:
        reason = str(error)
        raise
    finally:
        supervising.cancel()
        await asyncio.gather(supervising, return_exceptions=True)
        scheduler.fail(reason)
        http.close()
        await supervisor.stop()
        # A slow reader has the rest of the drain's time to fetch a reply that is complete.
        farewell = max(_FAREWELL_SECONDS, deadline - time.monotonic())
        await first(asyncio.shield(http.serving), stop.hurried.wait(), asyncio.sleep(farewell))
        http.disconnect()
        await http.serving


async def _serve_when_ready(supervisor: Supervisor, http: HttpServer) -> None:
    scheduler, (tokenizer, facts) = supervisor.scheduler, await when_ready(supervisor)
    http.app = create_app(scheduler, tokenizer, replace(facts, max_calls=http.max_calls))
    http.on_refusal = partial(scheduler.metrics.count_response, UNKNOWN_ROUTE, 503)
    logger.info("ready at %s", http.url)
    await asyncio.shield(http.serving)


async def _trim_for_ever() -> None:
    """Or the process would stay as large as its largest burst of bodies and stored pages."""
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        trim_heap()


async def _drain(
    scheduler: SchedulerClient, supervising: asyncio.Task, stop: StopRequests, seconds: float
) -> None:
    """Let open requests finish. The ranks are still supervised, so a crash loses none of them."""
    scheduler.stop_admitting(_SHUTTING_DOWN)
    logger.info(
        "stopping: %d open request(s) get up to %g s; Ctrl-C exits at once",
        scheduler.open_requests,
        seconds,
    )
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await first(scheduler.drained(), stop.hurried.wait(), asyncio.shield(supervising))
    if scheduler.open_requests:
        logger.warning("ending %d request(s) that did not finish in time", scheduler.open_requests)
