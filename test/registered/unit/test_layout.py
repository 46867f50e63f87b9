"""How layers go to stages. What each rank owns within one is tested with the mover."""

import pytest

from devtools.models.geometry import toy_geometry
from runtime.layout import Axis, Geometry, Layout, Split
from runtime.models.checkpoint.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("layers", "head_layers", "weights", "partition"),
    [
        (24, 12.3, (1, 1), (12, 12)),  # the 0.8B hybrid
        (24, 12.3, (1, 1, 1), (8, 8, 8)),
        (64, 3.3, (1, 1, 1, 1), (15, 17, 17, 15)),  # the 27B hybrid
        (64, 0.5, (1, 1, 1, 1), (16, 16, 16, 16)),
        (30, 0, (1, 1, 1, 1), (8, 8, 7, 7)),
        (24, 0, (2, 1), (16, 8)),
        (4, 0, (1, 1000, 1), (1, 2, 1)),
    ],
)
def test_layers_follow_the_stages_weights_and_make_room_for_the_head(
    layers, head_layers, weights, partition
):
    geometry = toy_geometry((Axis.KV_HEAD,) * layers, 4, 0, 64, 64, head_layers)
    assert Layout.balanced(geometry, len(weights), 1, weights).partition == partition


@pytest.mark.parametrize(
    ("layers", "weights", "partition"),
    [
        (4, (1, 1), (2, 3)),
        (8, (1, 1, 1, 1), (2, 2, 2, 3)),
        (8, (100, 1), (6, 3)),
        (24, (1, 1), (13, 12)),
        (4, (1, 1, 1, 1), (1, 1, 1, 2)),  # too few layers, which the flags then refuse
    ],
)
def test_a_draft_head_keeps_the_last_gdn_layer_in_its_stage(layers, weights, partition):
    mixers = (Axis.STATE_HEAD, Axis.KV_HEAD) * (layers // 2) + (Axis.KV_HEAD,)
    geometry = toy_geometry(mixers, 4, 4, 64, 64, draft_head=True)
    assert Layout.balanced(geometry, len(weights), 1, weights).partition == partition


def test_equal_weights_deal_exactly_as_none_do():
    geometry = toy_geometry((Axis.KV_HEAD,) * 7, 5, 0, 168, 259)
    plain, weighted = Layout.even(geometry, 2, 3), Layout.balanced(geometry, 2, 3, (0.1,) * 6)
    for rank in range(6):
        assert weighted.cells(Axis.KV_HEAD, rank) == plain.cells(Axis.KV_HEAD, rank)


HEADS = Split(Axis.KV_HEAD, 4)
DENSE = HEADS, Split(Axis.MLP, 640, granule=128)
SPARSE = HEADS, Split(Axis.SHARED_EXPERT, 128, granule=128), Split(Axis.EXPERT, 7)
MIXTURE = Geometry((DENSE, SPARSE) * 6, vocabulary=64)


@pytest.mark.parametrize(("tp", "weights"), [(1, ()), (3, ()), (12, ()), (3, (5, 1, 0.01))])
def test_each_expert_has_one_owner_and_no_group_of_columns_is_cut(tp, weights):
    layout = Layout(MIXTURE, (12,), tp, weights)
    for layer in range(12):
        axes = {Axis.EXPERT: (0, 7), Axis.MLP: (640, 0), Axis.SHARED_EXPERT: (0, 128)}
        for axis, sizes in axes.items():
            shares = [layout.share(axis, layer, rank) for rank in range(tp)]
            assert [at for share in shares for at in share] == list(range(sizes[layer % 2]))
            assert axis is Axis.EXPERT or not any(share.start % 128 for share in shares)


@pytest.mark.parametrize(("weights", "experts"), [((), [21, 21]), ((2, 1), [28, 14])])
def test_spare_experts_rotate_though_only_every_other_layer_has_any(weights, experts):
    layout = Layout(MIXTURE, (12,), 2, weights)
    for axis, expected in (
        (Axis.EXPERT, experts),
        (Axis.SHARED_EXPERT, [n * 128 // 7 for n in experts]),
    ):
        owned = [
            sum(len(layout.share(axis, at, rank)) for at in range(1, 12, 2)) for rank in (0, 1)
        ]
        assert owned == expected


def test_the_head_is_weighed_against_the_checkpoints_layers(hybrid):
    checkpoint = Checkpoint.open(str(hybrid))
    spec = checkpoint.spec
    head = spec.vocabulary * spec.hidden
    parameters = checkpoint.weight_bytes / {"float32": 4, "bfloat16": 2}[checkpoint.dtype]
    layer = (parameters - 2 * head) / len(spec.layers)
    assert spec.geometry.head_layers == pytest.approx(head / layer, rel=0.03)
