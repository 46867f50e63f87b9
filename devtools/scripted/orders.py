"""What a script can tell a rank besides plans. Orders and plans share one channel, in order."""

from pathlib import Path
from typing import Literal

from runtime.protocol.plan import Pool, StepPlan, StepResult, WireStruct

Fault = Literal["generation", "layout", "missing", "checksum"]
"""Each is named for the reason with which it should be refused."""

Activity = Literal["restore", "move", "step"]


class InjectFault(WireStruct, frozen=True, tag=True):
    """Spoil a page or slot: its ledger entry, or for "checksum" one of its bytes."""

    pool: Pool
    index: int
    fault: Fault


class Delay(WireStruct, frozen=True, tag=True):
    """From now on, wait before each restore, move or step."""

    activity: Activity
    seconds: float


class Reset(WireStruct, frozen=True, tag=True):
    """Forget the books and the delays, for a new leader. The pools keep their bytes."""


class StatusRequest(WireStruct, frozen=True, tag=True):
    """Ask for a `RankStatus`, which also shows that all that was sent before is done."""

    ticket: int


class RankStatus(WireStruct, frozen=True, tag=True):
    ticket: int
    rank: int
    sequences: int  # still open
    delays: int  # served since the last reset


ToRank = StepPlan | InjectFault | Delay | Reset | StatusRequest
FromRank = StepResult | RankStatus


def log_file(run_folder: str, rank: int) -> Path:
    """Where a rank's standard error goes."""
    return Path(run_folder, f"log-{rank}")
