"""What a script can tell a rank besides plans. Orders and plans share one channel, in order."""

from pathlib import Path
from typing import Literal

from runtime.protocol.plan import Pool, StepPlan, StepResult, WireStruct

Fault = Literal["generation", "layout", "missing", "checksum"]
"""Each is named for the reason with which it should be refused."""

Activity = Literal["restore", "move", "step"]


class InjectFault(WireStruct, frozen=True, tag=True):
    """Tells a rank to corrupt a page or slot: its ledger entry, or for "checksum" a byte."""

    pool: Pool
    index: int
    fault: Fault


class Delay(WireStruct, frozen=True, tag=True):
    """Tells a rank to wait before each restore, move or step from now on."""

    activity: Activity
    seconds: float


class Reset(WireStruct, frozen=True, tag=True):
    """Tells a rank to forget its ledger and delays, for a new leader. Pools keep their bytes."""


class StatusRequest(WireStruct, frozen=True, tag=True):
    """Asks a rank for its `RankStatus`, which also shows that all sent before is done."""

    ticket: int


class RankStatus(WireStruct, frozen=True, tag=True):
    """A scripted rank's answer to a `StatusRequest`."""

    ticket: int
    rank: int
    sequences: int  # still open
    delays: int  # served since the last reset


ToRank = StepPlan | InjectFault | Delay | Reset | StatusRequest
FromRank = StepResult | RankStatus


def log_file(run_folder: str, rank: int) -> Path:
    """Where a rank's standard error goes."""
    return Path(run_folder, f"log-{rank}")
