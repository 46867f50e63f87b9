"""Connects every two ranks through gloo, and leaves no port open.

gloo does not authenticate: a caller's first eight bytes name the connection that it is taken for.
So its port is open only while all ranks are connecting, and they then try every connection.
"""

import logging
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import HashStore, ProcessGroupGloo, Store

from runtime.distributed.group import Group, all_gather_object
from runtime.distributed.ports import listening_descriptors, stop_listening
from runtime.errors import BootError

logger = logging.getLogger(__name__)

_ATTEMPTS = 5
# The ranks begin each part together, so this need not cover a slow peer's boot.
_TIMEOUT = timedelta(seconds=5)


def connect_gloo(rank: int, everyone: Group, address: str) -> Any:
    """Return a `ProcessGroupGloo` of all ranks, which call this together. Each wait on it must
    name its own timeout."""
    for _ in range(_ATTEMPTS):
        _all_succeeded(everyone, True)  # no port opens while a rank is still to come
        gloo = _connect(rank, everyone, address)
        if _all_succeeded(everyone, gloo is not None) and _all_succeeded(
            everyone, _greet(gloo, rank, everyone.size)
        ):
            return gloo
        del gloo
    raise BootError(
        f"the ranks could not connect to each other in {_ATTEMPTS} attempts; see the log above, "
        "let the nodes reach each other on all TCP ports, and keep other programs off those"
    )


def _connect(rank: int, everyone: Group, address: str) -> Any:
    """Return the process group, or None if a connection failed."""
    others = listening_descriptors()
    # Only these options can name the address. The default is that of the host's name.
    options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [ProcessGroupGloo.create_device(hostname=address, lazy_init=False)]
    options._timeout = _TIMEOUT
    options._threads = 1
    (listener,) = listening_descriptors() - others
    # A device numbers its connections from 0, and scanners send zeros. This group uses that up.
    ProcessGroupGloo(HashStore(), 0, 1, options)
    try:
        return ProcessGroupGloo(_GatheredStore(everyone), rank, everyone.size, options)
    except RuntimeError as error:
        _warn(rank, error)
        return None
    finally:
        stop_listening(listener)


def _greet(gloo: Any, rank: int, size: int) -> bool:
    """Exchange a message with every peer. One whose place a stranger took hears nothing."""
    peers = [peer for peer in range(size) if peer != rank]
    try:
        works = [
            call([torch.zeros(1, device="cpu")], peer, 0)
            for peer in peers
            for call in (gloo.send, gloo.recv)
        ]
        for work in works:
            work.wait(_TIMEOUT)
    except RuntimeError as error:
        _warn(rank, error)
        return False
    return True


def _warn(rank: int, error: RuntimeError) -> None:
    logger.warning("rank %d could not reach a peer (%s)", rank, " ".join(str(error).split()))


def _all_succeeded(everyone: Group, succeeded: bool) -> bool:
    return all(everyone.all_gather(torch.tensor(succeeded, device="cpu")).tolist())


class _GatheredStore(Store):
    """Tells gloo's ranks each other's addresses through a group, so that no store needs a port.

    `set` is a collective. That suits gloo, where each rank sets its own key before it reads any.
    """

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        own = {key: value.encode() if isinstance(value, str) else value}
        for entry in all_gather_object(self._group, own, dict[str, bytes]):
            self._values |= entry

    def get(self, key: str) -> bytes:
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        if missing := [key for key in keys if key not in self._values]:
            raise KeyError(f"gloo waits for {missing}, which no rank has set")
