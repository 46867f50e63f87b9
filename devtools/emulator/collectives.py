"""Records a rank's calls to `torch.distributed`, and judges all ranks' records by NCCL's rules."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from devtools.emulator.device import GARBAGE, as_bytes

_SETTLE_SECONDS = 30.0


class Call(msgspec.Struct, frozen=True):
    """One recorded call to `torch.distributed`. Without members, it is a note or a wait."""

    kind: str
    members: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()  # in bytes; of an all-to-all: sent to each, then received from each
    fused: bool = False  # a receive that is one call with the send before it


class Recorder:
    """Appends each of a rank's calls to `torch.distributed` to a file, and makes those that do
    not block end as late as they may."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._file = (folder / f"rank-{rank}.jsonl").open("ab", buffering=0)
        self._rank = rank
        self._stream: deque[_LateWork] = deque()

    def note(
        self, kind: str, members: tuple[int, ...] = (), *sizes: int, fused: bool = False
    ) -> None:
        self._file.write(msgspec.json.encode(Call(kind, members, sizes, fused)) + b"\n")

    def install(self) -> None:
        def watch(name: str, describe: Callable[..., tuple]) -> None:
            real = getattr(dist, name)

            def watched(*arguments: Any, **options: Any) -> Any:
                self.note(name, *describe(*arguments, **options))
                return real(*arguments, **options)

            setattr(dist, name, watched)

        watch("new_group", lambda ranks, _: (_members(), *ranks))
        watch("all_gather", lambda _, x, group: (_members(group), x.nbytes))
        watch("all_to_all_single", lambda _, __, received, sent: (_members(), *sent, *received))
        for name, late in ("all_reduce", self._all_reduce), ("batch_isend_irecv", self._exchange):
            setattr(dist, name, partial(late, getattr(dist, name)))

    def _all_reduce(self, real: Any, x: Tensor, group: Any, async_op: bool = False) -> Any:
        self.note("start_all_reduce" if async_op else "all_reduce", _members(group), x.nbytes)
        if not async_op:
            return real(x, group=group)
        total = x.clone()
        works = [real(total, group=group, async_op=True)]
        return _LateWork(self._stream, works, [], [(x, total)], partial(self.note, "summed"))

    def _exchange(self, real: Any, operations: list[dist.P2POp]) -> list[Any]:
        sources, results, stand_ins = [], [], []
        for each in operations:
            x, copy = each.tensor, each.tensor.clone()
            if each.op is dist.isend:
                self.note("isend", (self._rank, each.peer), x.nbytes)
                sources.append((x, copy))
            else:
                self.note("recv", (each.peer, self._rank), x.nbytes, fused=bool(sources))
                results.append((x, copy))
            stand_ins.append(dist.P2POp(each.op, copy, each.peer))
        ended = partial(self.note, "wait" if sources else "received")
        return [_LateWork(self._stream, real(stand_ins), sources, results, ended)]


def _members(group: Any = None) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


class _LateWork:
    """The handle of a call that ran on copies, and takes effect when it or a later one is awaited.

    Until then its results are garbage, and neither they nor its sources may change. Both are
    pairs of the caller's tensor and its copy.
    """

    def __init__(
        self,
        stream: "deque[_LateWork]",
        works: list[Any],
        sources: list[tuple[Tensor, Tensor]],
        results: list[tuple[Tensor, Tensor]],
        ended: Callable[[], None],
    ) -> None:
        self._stream, self._works, self._ended = stream, works, ended
        self._sources, self._results = sources, results
        for x, _ in results:
            as_bytes(x).fill_(GARBAGE)
        stream.append(self)

    def wait(self) -> None:
        while self in self._stream:
            self._stream.popleft()._end()

    def _end(self) -> None:
        self._ended()
        for work in self._works:
            work.wait()
        kept = [torch.equal(as_bytes(x), as_bytes(copy)) for x, copy in self._sources]
        kept += [bool((as_bytes(x) == GARBAGE).all()) for x, _ in self._results]
        assert all(kept), "a tensor was written before its call was known to be done"
        for x, copy in self._results:
            x.copy_(copy)


def read_records(folder: Path, ranks: int) -> list[list[Call]]:
    decoder = msgspec.json.Decoder(Call)
    return [decoder.decode_lines((folder / f"rank-{r}.jsonl").read_bytes()) for r in range(ranks)]


def await_no_deadlock(folder: Path, ranks: int) -> list[list[Call]]:
    """Return a running server's records once they pass `check_no_deadlock`, or fail as it does.

    An idle server still moves pages, and a stop would cut one rank's record shorter than another's.
    """
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        try:
            check_no_deadlock(records := read_records(folder, ranks))
            return records
        except (AssertionError, msgspec.DecodeError):
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.2)


def check_no_deadlock(records: list[list[Call]]) -> None:
    """Assert that the calls complete although each, a send too, blocks its rank until all members
    make it; that the members agree on it; and that no rank ever has two calls outstanding, other
    than all-reduces that queue on one group's stream.

    Blocking calls in a fixed order complete in every schedule if they do in one. A send and a
    receive in one call are judged one after the other, which asks more of them.
    """
    for rank, record in enumerate(records):
        _check_outstanding(rank, record)

    queues = [deque(call for call in record if call.members) for record in records]
    while any(queues):
        heads = [queue[0] if queue else None for queue in queues]
        for members in {head.members for head in heads if head}:
            calls = [own for rank in members if (own := heads[rank]) and own.members == members]
            if len(calls) == len(members):
                assert _agree(calls), f"ranks {members} disagree: {calls}"
                for rank in members:
                    queues[rank].popleft()
                break
        else:
            raise AssertionError(f"deadlock: the ranks wait in {heads}")


def _check_outstanding(rank: int, record: list[Call]) -> None:
    sending, sums = False, deque[Call]()
    for call in record:
        if call.members:
            assert not sending or call.fused, f"rank {rank} calls {call} beside a send"
            queues = all((it.kind, it.members) == (call.kind, call.members) for it in sums)
            assert queues, f"rank {rank} calls {call} beside an all-reduce"
        sending = call.kind == "isend" or (sending and call.kind != "wait")
        if call.kind == "start_all_reduce":
            sums.append(call)
        elif call.kind == "summed":
            sums.popleft()


def _agree(calls: list[Call]) -> bool:
    kinds, count = [call.kind for call in calls], len(calls)
    if kinds == ["all_to_all_single"] * count:
        pairs = [(a, b) for a in range(count) for b in range(count)]
        return all(calls[a].sizes[b] == calls[b].sizes[count + a] for a, b in pairs)
    matched = kinds == ["isend", "recv"] or (
        len(set(kinds)) == 1 and kinds[0] not in ("isend", "recv")
    )
    return matched and len({call.sizes for call in calls}) == 1
