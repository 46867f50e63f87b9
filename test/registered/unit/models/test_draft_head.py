import torch

from devtools.models.geometry import toy_geometry
from runtime.kernels.interface import Batch
from runtime.layout import Axis, Layout
from runtime.models.draft_head import LastHidden

HIDDEN, SLOTS = 14, 6  # three heads of five channels, and so one to spare


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def batch(starts, past, slots, captures, tentative=None):
    none = torch.empty(0)
    return Batch(starts, past, none, slots, captures, none, none, 1, tentative)


def test_slots_and_captures_get_the_hidden_state_of_their_last_token_on_any_ranks():
    layout = Layout(toy_geometry((Axis.STATE_HEAD, Axis.KV_HEAD), 1, 3, 16, 16), (2,), tp=4)
    cells = [
        torch.full((SLOTS + 1, len(layout.share(Axis.STATE_HEAD, 0, rank)), 5), 7.0)
        for rank in range(4)
    ]
    ranks = [
        LastHidden(layout, rank, lambda _, own=own: {"hidden": own}, HIDDEN)
        for rank, own in enumerate(cells)
    ]
    hidden = torch.randn(5, HIDDEN)
    written = batch(ints(0, 2, 5), ints(3, 0), ints(4, 1), ints(-1, -1, -1, 2, -1), ints(1, 0))
    for each in ranks:
        each.write(hidden, written)

    read = batch(ints(0, 1, 2, 3, 4), ints(9, 9, 9, 0), ints(1, 2, 4, 1), ints(-1, -1, -1, -1))
    last, captured, tentative, fresh = sum(each.share(read) for each in ranks)
    assert torch.equal(last, hidden[4]) and torch.equal(captured, hidden[3])
    assert (tentative == 7).all() and not fresh.any()
