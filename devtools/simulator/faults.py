"""Ways for one rank's page or slot to go bad."""

from typing import Literal

from devtools.simulator.cluster import SimCluster
from runtime.protocol.plan import Pool, other_phase

Fault = Literal["missing", "generation", "layout", "position", "checksum"]
"""Named for the refusal it should cause. All but the last are visible in the ledger."""

LEDGER_FAULTS: tuple[Fault, ...] = ("missing", "generation", "layout", "position")


def corrupt(cluster: SimCluster, rank: int, pool: Pool, index: int, fault: Fault) -> None:
    """Spoil the bytes, so that a refusal which is missed or mishandled gives a wrong token."""
    victim = cluster.world.ranks[rank]
    entries = victim.plan_checker.ledger.entries[pool]
    if (entry := entries[index]) is None:
        return
    cluster.audit.corrupted = True
    for column in victim.memory[pool]:
        column[index] += 1
    match fault:
        case "missing":
            entries[index] = None
        case "generation":
            entry.generation -= 1
        case "layout":
            entry.layout = other_phase(entry.layout or "pp")
            entry.digest += 1  # or a second such fault would hide the first
        case "position":
            entry.position += 1
        case "checksum":
            return
    # A real entry changes only through the plan checker, which then walks the page tables again.
    for sequence in victim.plan_checker.sequences.values():
        sequence.checked_at = -1
