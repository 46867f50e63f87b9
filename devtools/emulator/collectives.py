"""Records a rank's calls to `torch.distributed`, and judges all ranks' records by NCCL's rules."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch.distributed as dist
from torch import Tensor


class Call(msgspec.Struct, frozen=True):
    """One recorded call to `torch.distributed`. Without members, it is a note or a send's wait."""

    kind: str
    members: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()  # in bytes; of an all-to-all: sent to each, then received from each


class Recorder:
    """Appends each of a rank's calls to `torch.distributed` to a file."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._file = (folder / f"rank-{rank}.jsonl").open("ab", buffering=0)
        self._rank = rank

    def note(self, kind: str, members: tuple[int, ...] = (), *sizes: int) -> None:
        self._file.write(msgspec.json.encode(Call(kind, members, sizes)) + b"\n")

    def install(self) -> None:
        def members(group: Any = None) -> tuple[int, ...]:
            return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))

        def watch(name: str, describe: Callable[..., tuple]) -> None:
            real = getattr(dist, name)

            def watched(*arguments: Any, **options: Any) -> Any:
                self.note(name, *describe(*arguments, **options))
                work = real(*arguments, **options)
                return _Send(work, self) if name == "isend" else work

            setattr(dist, name, watched)

        def pair(x: Tensor, source: int, target: int) -> tuple:
            return (source, target), x.nbytes

        watch("new_group", lambda ranks, _: (members(), *ranks))
        watch("all_reduce", lambda x, group: (members(group), x.nbytes))
        watch("all_gather", lambda _, x, group: (members(group), x.nbytes))
        watch("all_to_all_single", lambda _, __, received, sent: (members(), *sent, *received))
        watch("isend", lambda x, peer: pair(x, self._rank, peer))
        watch("recv", lambda x, peer: pair(x, peer, self._rank))


class _Send:
    """An `isend`'s handle that records when it is waited for."""

    def __init__(self, work: Any, recorder: Recorder) -> None:
        self._work, self._recorder = work, recorder

    def wait(self) -> None:
        self._recorder.note("wait")
        self._work.wait()


def read_records(folder: Path, ranks: int) -> list[list[Call]]:
    decoder = msgspec.json.Decoder(Call)
    return [decoder.decode_lines((folder / f"rank-{r}.jsonl").read_bytes()) for r in range(ranks)]


def check_no_deadlock(records: list[list[Call]]) -> None:
    """Assert that the calls complete although each, a send too, blocks its rank until all members
    make it; that the members agree on it; and that no rank ever has two calls outstanding.

    Blocking calls in a fixed order complete in every schedule if they do in one.
    """
    for rank, record in enumerate(records):
        sending = False
        for call in record:
            assert not (sending and call.members), f"rank {rank} calls {call} beside a send"
            sending = call.kind == "isend" or (sending and call.kind != "wait")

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


def _agree(calls: list[Call]) -> bool:
    kinds, count = [call.kind for call in calls], len(calls)
    if kinds == ["all_to_all_single"] * count:
        pairs = [(a, b) for a in range(count) for b in range(count)]
        return all(calls[a].sizes[b] == calls[b].sizes[count + a] for a, b in pairs)
    matched = kinds == ["isend", "recv"] or (
        len(set(kinds)) == 1 and kinds[0] not in ("isend", "recv")
    )
    return matched and len({call.sizes for call in calls}) == 1
