"""As much of the GPU path as can run without a GPU."""

from collections import Counter
from importlib.util import find_spec
from itertools import pairwise

import pytest

from devtools.emulator.collectives import Call, await_no_deadlock, check_no_deadlock, read_records
from devtools.model_maker import cached_model
from devtools.models.draft_head import make_drafting_model
from devtools.models.oracle import Oracle
from devtools.rigs.load import ask_together, check_answers, random_prompts
from devtools.rigs.server import Server

FLAGS = "--dtype float32 --chunked-prefill-size 24 --max-running-requests 6 --context-length 512"


def exercise(server, oracle):
    """Flips, hits, padded batches, aborts in mid-stream, and a refusal."""
    prompts = random_prompts("emulated", [1, 9, 33, 70, 300])
    check_answers(oracle, ask_together(server, prompts, 20) + ask_together(server, prompts, 20))
    for prompt in prompts[2:4]:
        body = {"prompt": prompt, "max_tokens": 400, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as stream:
            next(stream.iter_lines())
    (prompt,) = random_prompts("refused", [40])
    check_answers(oracle, [server.generate(prompt, 3, rid="forget"), server.generate(prompt, 3)])
    server.wait_until_idle()
    assert server.metric("resume_refusals_total") == 1
    assert server.metric("cached_tokens_total") > 0
    assert server.metric("flips_total") >= 6


def emulate(model, layout, cards, records, swapped=0, overlapped=20, hosts=""):
    env = {"EMULATOR_CARDS": str(cards), "EMULATOR_RECORDS": str(records)}
    env |= {"EMULATOR_SWAPPED": str(swapped), "EMULATOR_OVERLAPPED": str(overlapped)}
    env["EMULATOR_HOSTS"] = hosts
    flags = f"{FLAGS} --flip-policy strict {layout}".split()
    return Server(model, *flags, env=env, module="devtools.emulator")


@pytest.mark.parametrize(
    ("layout", "ranks", "swapped"),
    [
        ("--pp 3", 3, 0.6),
        pytest.param(
            "--pp 3 --tp 2 --decode-pp 2 --canary --disable-overlap-schedule",
            6,
            0,
            marks=pytest.mark.soak,
        ),
    ],
)
def test_late_copies_change_no_answer_and_nccl_cannot_deadlock(
    layout, ranks, swapped, hybrid, hybrid_oracle, tmp_path
):
    with emulate(hybrid, layout, ranks, tmp_path, swapped, overlapped=4) as server:
        exercise(server, hybrid_oracle)
        assert bool(server.metric("flip_bytes_total", kind="weights")) == bool(swapped)
        records = await_no_deadlock(tmp_path, ranks)
    seen = Counter(call.kind for record in records for call in record)
    for kind in "all_reduce", "all_gather", "all_to_all_single", "isend", "recv", "replayed":
        assert seen[kind] > 0
    assert seen["start_all_reduce"] == seen["summed"] > 0
    assert any(call.fused for record in records for call in record)
    assert seen["ran ahead"] > 0 or "--disable-overlap-schedule" in layout


@pytest.mark.soak
def test_stages_on_separate_hosts_gather_the_shares_that_nccl_brings(
    hybrid, hybrid_oracle, tmp_path
):
    with emulate(hybrid, "--pp 3 --tp 2", 6, tmp_path, overlapped=4, hosts="0 0 1 1 2 2") as server:
        exercise(server, hybrid_oracle)
        records = await_no_deadlock(tmp_path, 6)
    calls = [call for call in records[2] if call.members]
    arrivals = [pair for pair in pairwise(calls) if pair[0].kind == "recv"][1:]  # past NCCL's check
    assert any(share.fused for share, _ in arrivals)
    assert all((then.kind, then.sizes) == ("all_gather", share.sizes) for share, then in arrivals)


@pytest.mark.parametrize("hosts", ["", pytest.param("0 0 1 1", marks=pytest.mark.soak)])
def test_ranks_that_share_a_card_exchange_through_the_host(hosts, hybrid, hybrid_oracle, tmp_path):
    with emulate(hybrid, "--pp 2 --tp 2", 1, tmp_path, hosts=hosts) as server:
        exercise(server, hybrid_oracle)
    assert not any(call.members for record in read_records(tmp_path, 4) for call in record)


def test_the_deadlock_check_refuses_what_gloo_would_let_pass():
    send, receive, wait = Call("isend", (0, 1), (8,)), Call("recv", (0, 1), (8,)), Call("wait")
    reduce = Call("all_reduce", (0, 1, 2), (4,))
    check_no_deadlock([[send, wait, reduce], [receive, reduce], [reduce]])
    with pytest.raises(AssertionError, match="deadlock"):
        check_no_deadlock([[send, wait, reduce], [reduce, receive], [reduce]])
    with pytest.raises(AssertionError, match="beside a send"):
        check_no_deadlock([[send, reduce, wait], [receive, reduce], [reduce]])
    with pytest.raises(AssertionError, match="disagree"):
        check_no_deadlock([[send, wait], [Call("recv", (0, 1), (4,))]])


def test_only_a_groups_own_all_reduces_and_a_fused_receive_may_be_outstanding_together():
    start, summed = Call("start_all_reduce", (0, 1), (4,)), Call("summed")
    check_no_deadlock([[start, start, summed, start, summed, summed]] * 2)
    others = Call("all_gather", (0, 1), (4,)), Call("start_all_reduce", (0, 1, 2), (4,))
    for other in *others, Call("isend", (0, 1), (4,)):
        with pytest.raises(AssertionError, match="beside an all-reduce"):
            check_no_deadlock([[start, start, summed, other, summed]] * 2)

    def relay(fused):
        middle = [Call("isend", (1, 2), (8,)), Call("recv", (0, 1), (8,), fused), Call("wait")]
        return [[Call("isend", (0, 1), (8,)), Call("wait")], middle, [Call("recv", (1, 2), (8,))]]

    check_no_deadlock(relay(True))
    with pytest.raises(AssertionError, match="beside a send"):
        check_no_deadlock(relay(False))


@pytest.mark.skipif(find_spec("triton") is None, reason="triton is not installed")
@pytest.mark.parametrize(
    "name", ["micro-hybrid", pytest.param("tiny-hybrid", marks=pytest.mark.soak)]
)
def test_the_triton_kernels_serve_a_hybrid_under_the_interpreter(name):
    model = cached_model(name)
    flags = "--kernel-backend triton --pp 2 --flip-policy strict --dtype float32 --device cpu"
    flags += " --flip-weights swap"
    with Server(model, *flags.split(), env={"TRITON_INTERPRET": "1"}) as server:
        check_answers(Oracle(model), ask_together(server, random_prompts("triton", [3, 19]), 4))
        assert server.get("/server_info")["kernel_backend"] == "triton"
        assert server.metric("flip_bytes_total", kind="gdn") > 0


@pytest.mark.soak
def test_late_copies_change_no_answer_with_a_draft_head(hybrid, tmp_path):
    model = make_drafting_model(hybrid, tmp_path / "model")
    with emulate(model, "--pp 2 --speculative-algorithm NEXTN", 2, tmp_path, 0.6) as server:
        oracle = Oracle(model)
        exercise(server, oracle)
        for lengths in [3], [19, 70], [16, 33]:  # few enough at a time for drafts to pay
            check_answers(oracle, ask_together(server, random_prompts("drafts", lengths), 40))
        accepted = server.metric("spec_accepted_tokens_total")
        assert 0 < accepted < server.metric("spec_draft_tokens_total")
        await_no_deadlock(tmp_path, 2)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_graphs_with_drafts_run_through_a_pipeline(tp, hybrid, tmp_path):
    model = make_drafting_model(hybrid, tmp_path / "model")
    flags = f"--pp 2 --tp {tp} --flip-policy off --speculative-algorithm NEXTN"
    flags += " --speculative-num-draft-tokens 3"
    with emulate(model, flags, 2 * tp, tmp_path, overlapped=6) as server:
        answers = ask_together(server, random_prompts("drafts", [3, 19, 33]), 40)
        check_answers(Oracle(model), answers)
        accepted = server.metric("spec_accepted_tokens_total")
        assert 0 < accepted < server.metric("spec_draft_tokens_total")
        await_no_deadlock(tmp_path, 2 * tp)
