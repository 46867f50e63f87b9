from random import Random

import pytest
from msgspec import structs

from runtime.phase_flip.cost_model import CostModel
from runtime.phase_flip.costs import Costs, LayoutCosts, StepSize, TimeCurve, mean_context
from runtime.scheduler.history import ReplyLengths

CURVE = TimeCurve((1, 64), (0.01, 0.1), read_seconds=1e-6, pair_seconds=1e-7, row_seconds=1e-3)


def model(flip_seconds=0.0):
    layouts = dict.fromkeys(("pp", "tp"), LayoutCosts(1, CURVE, CURVE))
    return CostModel(Costs(layouts, 1e-8, flip_seconds))


def observe(model, tokens, context, seconds, rows=1, phase="tp"):
    kind = "decode" if tokens == rows else "prefill"
    if model.wants_step(phase, kind, tokens, seconds):
        size = StepSize(tokens, rows, rows * context, tokens * context)
        model.observe_step(phase, kind, size, [seconds])


def test_steps_on_a_long_context_do_not_make_short_ones_seem_slower():
    learner = model()
    for tokens in [1, 64] * 20:
        observe(learner, tokens, 50_000, CURVE(tokens, 50_000))
    assert learner.costs().layouts["pp"].latency(64) == pytest.approx(0.1)


def test_attention_that_is_dearer_than_the_probe_found_is_learned():
    learner, truth = model(), structs.replace(CURVE, pair_seconds=2e-7)
    for context in [0, 50_000] * 30:
        observe(learner, 64, context, truth(64, context))
    learned = learner.costs().layouts["tp"].latency
    for context in 0, 50_000:
        assert learned(64, context) == pytest.approx(truth(64, context), rel=0.05)


def test_attention_within_a_chunk_is_priced_beyond_the_probed_sizes():
    def truth(tokens):
        return 0.005 + 1e-3 * tokens + 6e-7 * tokens**2 / 2

    curve = TimeCurve((1, 24, 64), tuple(map(truth, (1, 24, 64))), pair_seconds=6e-7)
    assert curve(1024) == pytest.approx(truth(1024))
    learner = CostModel(Costs({"tp": LayoutCosts(1, curve, curve)}, 0.0, 0.0))
    observe(learner, 1024, 0, truth(1024))
    assert learner.costs().layouts["tp"].latency(64) == pytest.approx(truth(64))


def test_a_batch_of_decodes_is_learned_apart_from_a_chunk_of_its_size():
    learner, truth = model(), structs.replace(CURVE, row_seconds=2e-3)
    for rows in [1, 64] * 30:
        observe(learner, 64, 0, truth(64, 0, rows), rows)
    learned = learner.costs().layouts["tp"].latency
    for rows in 1, 64:
        assert learned(64, 0, rows) == pytest.approx(truth(64, 0, rows), rel=0.05)


def decode_ratio(learner):
    pp, tp = (each.decode_seconds(1) for each in learner.costs().layouts.values())
    return pp / tp


def test_a_busy_machine_slows_both_layouts_and_a_hiccup_neither():
    learner = model()
    for seconds in [0.01] * 52 + [0.04] * 2 + [0.01] * 50 + [0.013] * 100:
        observe(learner, 1, 0, seconds)
    assert learner.costs().layouts["tp"].decode_seconds(1) == pytest.approx(0.013, rel=0.02)
    assert decode_ratio(learner) == pytest.approx(1, rel=0.05)


def test_a_few_steps_correct_a_layout_that_has_not_run_and_end_the_doubt():
    learner = model()
    for _ in range(100):
        observe(learner, 1, 0, 0.01)
    before = learner.evidence("pp", "decode")
    for _ in range(4):
        observe(learner, 1, 0, 0.005, phase="pp")
    after = learner.evidence("pp", "decode")
    assert decode_ratio(learner) == pytest.approx(0.5, rel=0.1)
    assert before.age > 1 and after.age == 0 and after.doubt < before.doubt / 3


def test_a_surprise_that_is_only_partly_believed_leaves_the_doubt():
    learner = model()
    for _ in range(100):
        observe(learner, 1, 0, 0.01)
    before = learner.evidence("pp", "decode").doubt
    observe(learner, 1, 0, 0.001, phase="pp")
    assert decode_ratio(learner) > 0.2
    assert learner.evidence("pp", "decode").doubt >= 0.99 * before


def test_prefills_that_are_slower_than_probed_leave_the_ratio_of_the_decodes_alone():
    learner = model()
    for tokens in ([64] * 8 + [1] * 32) * 4:
        observe(learner, tokens, 0, CURVE(tokens) * (1.6 if tokens > 1 else 1), phase="pp")
    assert decode_ratio(learner) == pytest.approx(1, rel=0.04)


@pytest.mark.parametrize(
    ("size", "seconds", "expected"),
    [(10**7, 0.02, 2e-9), (10**7, 0.2, 2e-8), (10**5, 2e-3, 1e-8), (5 * 10**5, 9e-3, 1e-8)],
)
def test_a_timed_move_shows_the_links_speed_unless_it_is_short_and_slow(size, seconds, expected):
    learner = model()
    learner.observe_link(size, seconds)
    assert learner.costs().seconds_per_byte == pytest.approx(expected, rel=0.1)


def test_stages_that_share_their_memorys_bandwidth_are_slower_only_in_a_full_pipeline():
    whole = TimeCurve(CURVE.tokens, (0.02, 0.2))
    pp = LayoutCosts(2, TimeCurve(CURVE.tokens, (0.01, 0.1)), whole, contention=1.5)
    learner = CostModel(Costs({"pp": pp, "tp": LayoutCosts(1, CURVE, CURVE)}, 1e-8, 0.0))
    for alone, stage in [(False, 0.015)] * 30 + [(True, 0.01)] * 30:
        pp, tp = learner.costs().layouts.values()
        found = pp.round_seconds(1), pp.round_seconds(2), tp.round_seconds(1)
        assert found == pytest.approx((0.02, 0.03, 0.01))
        learner.wants_step("pp", "decode", 1, stage)
        learner.observe_step("pp", "decode", StepSize(1), [stage, stage], alone)
    assert pp.slowest(64) == pytest.approx(0.1, rel=0.01)


def test_noisy_steps_widen_the_margin_that_a_flip_must_clear():
    margins = []
    for noise in 0.02, 0.5:
        learner, rng = model(), Random(0)
        for _ in range(200):
            observe(learner, 64, 0, 0.1 * rng.uniform(1 - noise, 1 + noise))
        margins.append(learner.margin)
    assert margins[0] < 0.015 and margins[1] > 0.07


def test_drafts_widen_a_step_and_shorten_a_reply():
    learner = model()
    for _ in range(500):
        learner.observe_drafts(rows=2, drafts=6, accepted=4)
    seconds = learner.costs().layouts["tp"].decode_seconds(1)
    assert seconds == pytest.approx(CURVE(4) / 3, rel=0.01)


def test_a_wait_for_pages_that_left_earlier_is_not_taken_for_a_slower_link():
    for awaited, expected in (10**7, 1e-8), (0, 1.5e-8):
        learner = model()
        for _ in range(10):
            learner.observe_move(10**7, 0.15, awaited)
        assert learner.costs().seconds_per_byte == pytest.approx(expected, rel=0.05)


def test_a_slow_refill_of_weights_is_not_taken_for_a_slower_link():
    learner = model(flip_seconds=1.0)
    for _ in range(20):
        learner.observe_move(10**7, 2.1)
    assert learner.costs().seconds_per_byte == 1e-8
    assert learner.costs().flip_seconds == pytest.approx(2.0, rel=0.01)


def test_a_reply_that_has_outlived_the_short_ones_is_expected_to_be_a_long_one():
    lengths = ReplyLengths()
    for length in [10, 10, 10, 1000] * 8:
        lengths.add(length, cut_off=False)
    assert lengths.left(1, 4096) == pytest.approx(257, rel=0.02)
    assert lengths.left(20, 4096) > 850
    assert lengths.left(20, 100) == 80
    assert lengths.left(2000, 8000) == 2000


def test_the_mean_context_weighs_each_token():
    assert mean_context([(1000, 1100), (0, 300)]) == (100 * 1050 + 300 * 150) / 400


def test_a_curve_of_small_steps_that_all_take_as_long_still_fills_the_pipeline():
    """A large model on CPUs, whose probe could afford 16 tokens."""
    stage, whole = (TimeCurve((1, 8, 16), (each,) * 3) for each in (0.5, 2.0))
    costs = LayoutCosts(4, stage, whole)
    assert [costs.best_chunk(tokens, 8192) for tokens in (1024, 7680)] == [64, 160]
