"""What clients and operators see of a restart, with the test as the ranks."""

import asyncio
import logging

import pytest
from msgspec import structs

from runtime.protocol.messages import (
    AbortRequest,
    CommandResult,
    DroppedFrames,
    FlipRecord,
    FlipTo,
    Pause,
    RequestOutput,
)
from runtime.protocol.plan import Sample

pytestmark = pytest.mark.anyio

MANUAL = pytest.mark.parametrize("unbooted", [{"flip_policy": "manual"}], indirect=True)


def ask(rig, rid, count=10, prompt=(5, 6, 7)):
    params = {"max_new_tokens": count}
    return rig.post("/generate", input_ids=list(prompt), sampling_params=params, rid=rid)


async def restart(rig, **ready):
    await rig.crash()
    await rig.announce(**ready)


async def hear_all(rig):
    """All that has been sent to the leader, up to a command that marks the end."""
    command = rig.post("/continue_generation")
    messages = []
    while not hasattr(message := await rig.hear(), "ticket"):
        messages.append(message)
    rig.tell(receipts=[CommandResult(message.ticket)])
    await command
    return messages


async def test_a_replay_differs_only_by_the_reply_and_usage_is_as_without_it(rig):
    reply = ask(rig, "a", 4)
    submit = await rig.hear()
    rig.tell([RequestOutput(submit.key, Sample([100, 101], [-1.0, -1.0]), cached_tokens=2)])
    await restart(rig)
    assert await rig.hear() == structs.replace(submit, reply=(100, 101))
    rig.tell([RequestOutput(submit.key, Sample([102, 103], [-1.0, -1.0]), 4, "length")])
    body = (await reply).json()
    assert body["output_ids"] == [100, 101, 102, 103]
    usage = {"prompt_tokens": 3, "completion_tokens": 4, "cached_tokens": 2}
    assert body["meta_info"].items() >= usage.items()
    assert await rig.metric("time_to_first_token_seconds_count") == 1


async def test_during_a_restart_requests_queue_aborts_work_and_commands_fail(rig):
    leaving, staying = ask(rig, "leaving"), ask(rig, "staying")
    flush = rig.post("/flush_cache")
    for _ in range(3):
        await rig.hear()
    await rig.post("/abort_request", rid="leaving")
    await rig.crash()
    assert (await leaving).json()["meta_info"]["finish_reason"] == {"type": "abort"}
    for refused in await flush, await rig.post("/flush_cache"), await rig.http.get("/health"):
        assert refused.status_code == 503
        assert "rank 0 died" in refused.text

    late = [ask(rig, f"late{number}") for number in range(4)]
    await rig.until(lambda: rig.scheduler.open_requests == 5)
    assert (await ask(rig, "too-many")).status_code == 429
    assert await rig.metric("requests_waiting") == 5
    assert (await rig.post("/abort_request", rid="late1")).json() == {"aborted": 1}
    assert (await late[1]).json()["meta_info"]["finish_reason"] == {"type": "abort"}

    await rig.announce()
    submits = await hear_all(rig)
    assert [submit.rid for submit in submits] == ["staying", "late0", "late2", "late3"]
    assert await rig.health() == 200
    for submit in submits:
        rig.emit(submit, [100], "stop")
    assert {reply.status_code for reply in await asyncio.gather(staying, *late)} == {200}


async def test_counters_and_the_epoch_go_on_from_where_they_were(rig, caplog):
    caplog.set_level(logging.INFO)
    rig.tell(epoch=3, running=1, refusals={"layout": 1}, computed_tokens={"tp": {"decode": 7}})
    await rig.crash()
    assert await rig.metric("requests_running") == 0
    await restart(rig)  # a boot that fails must not count the totals again
    flip = FlipRecord("tp", 1, 1, 0, 0, 0, 0.001, "decode_ready")
    rig.tell(flips=[flip], epoch=1, computed_tokens={"tp": {"decode": 2, "prefill": 5}})
    await rig.settle()
    assert (await rig.http.get("/phase")).json()["epoch"] == 4
    assert "[flip] pp_to_tp epoch=4 " in caplog.text
    assert await rig.metric('computed_tokens_total{kind="decode",phase="tp"}') == 9
    assert await rig.metric('computed_tokens_total{kind="prefill",phase="tp"}') == 5
    assert await rig.metric('resume_refusals_total{reason="layout"}') == 1
    assert await rig.metric("restarts_total") == 2
    assert (await rig.http.get("/server_info")).json()["ranks"][0]["pid"] == 3


async def test_dropped_frames_are_the_placements_and_the_leaders_together(rig):
    rig.dropped = 100
    rig.updates.send(DroppedFrames(20))
    await rig.until(lambda: b"dropped_frames_total 120" in rig.scheduler.metrics.render())


@MANUAL
async def test_a_pause_and_a_manual_phase_are_restored_before_any_replay(rig):
    reply = ask(rig, "a")
    await rig.hear()
    rig.tell(paused=True, phase="tp", epoch=1)
    for _ in range(2):  # the first restoration is cut short
        await restart(rig)
        pause = await rig.hear()
        assert pause.action == Pause("in_place")
        rig.tell(receipts=[CommandResult(pause.ticket)], paused=True)
        flip = await rig.hear()
        assert flip.action == FlipTo("tp")
        assert await rig.health() == 503
        assert (await rig.http.get("/phase")).json().items() >= {"phase": "tp"}.items()
    rig.tell(receipts=[CommandResult(flip.ticket)], paused=True, phase="tp", epoch=1)
    rig.emit(await rig.hear(), [100], "stop")
    assert (await reply).status_code == await rig.health() == 200


async def test_a_policy_chooses_its_own_phase_after_a_restart(rig):
    rig.tell(phase="tp", epoch=1)
    await restart(rig)
    assert await hear_all(rig) == []


async def test_a_context_that_shrank_cuts_replies_short_and_refuses_what_cannot_fit(rig):
    replies, submits = [], []
    for length in 10, 19, 30:
        replies.append(ask(rig, f"of{length}", 100, [5] * length))
        submits.append(await rig.hear())
    rig.emit(submits[1], [100, 101])
    await restart(rig, context_length=20)
    [replay] = await hear_all(rig)
    assert (replay.rid, replay.max_new_tokens) == ("of10", 10)
    assert (await replies[1]).json()["meta_info"]["finish_reason"]["type"] == "length"
    assert (await replies[2]).status_code == 500
    assert "context holds 20" in (await replies[2]).text
    assert (await ask(rig, "new", 1, [5] * 30)).status_code == 400
    assert (await rig.http.get("/v1/models")).json()["data"][0]["max_model_len"] == 20
    rig.emit(replay, [100], "stop")
    await replies[0]


async def test_suspects_run_alone_and_only_the_one_that_crashes_twice_more_is_failed(rig):
    replies = {}
    for rid in "before", "poison", "after":
        replies[rid] = ask(rig, rid)
        rig.tell(admitted=[await rig.hear()])
    await restart(rig)
    submits = await hear_all(rig)
    assert len(submits) == 3
    rig.tell(admitted=submits)
    await restart(rig)
    replies["late"] = ask(rig, "late")

    async def trial_of(rid):
        [submit] = await hear_all(rig)
        assert (submit.rid, submit.max_new_tokens) == (rid, 2)
        return submit

    rig.emit(await trial_of("before"), [99, 100], "length")
    await rig.settle()
    for _ in range(2):
        await trial_of("poison")
        assert not replies["poison"].done()
        await restart(rig)
    failed = await replies.pop("poison")
    assert (failed.status_code, failed.headers["x-should-retry"]) == (500, "false")
    assert "ran alone (rank 0 died)" in failed.text

    submits = await hear_all(rig)
    assert [(each.rid, each.reply, each.max_new_tokens) for each in submits] == [
        ("before", (99, 100), 10),
        ("after", (), 10),
        ("late", (), 10),
    ]
    for submit in submits:
        rig.emit(submit, [101], "stop")
    outputs = [(await reply).json()["output_ids"] for reply in replies.values()]
    assert outputs == [[99, 100, 101], [101], [101]]


async def test_a_request_that_advances_survives_seven_unrelated_crashes(rig):
    reply = ask(rig, "a", 15)
    for token in range(100, 114, 2):
        rig.emit(submit := await rig.hear(), [token])
        rig.emit(submit, [token + 1])
        await restart(rig)
    rig.emit(await rig.hear(), [114], "length")
    assert (await reply).json()["output_ids"] == list(range(100, 115))


async def test_a_request_that_crashes_every_decode_step_is_failed(rig):
    reply = ask(rig, "a", 100)
    for _ in range(4):
        rig.tell(admitted=[submit := await rig.hear()])
        rig.emit(submit, [100])
        assert submit.max_new_tokens >= len(submit.reply) + 2
        await restart(rig)
    assert "ran alone" in (await reply).text


async def test_of_a_queue_only_the_oldest_is_tried_before_a_healthy_stream_resumes(rig):
    submits = []
    for rid in "stream", "first", "second", "third":
        ask(rig, rid)
        submits.append(await rig.hear())
    for _ in range(2):
        rig.tell(admitted=submits[:1])
        rig.emit(submits[0], [100, 101])
        await restart(rig)
        submits = await hear_all(rig)
    assert [each.rid for each in submits] == ["first"]
    rig.emit(submits[0], [100, 101], "length")
    await rig.settle()
    assert [each.rid for each in await hear_all(rig)] == ["stream", "first", "second", "third"]


async def test_a_request_that_crashes_admission_is_failed_behind_an_older_one(rig):
    older = ask(rig, "older")
    rig.tell(admitted=[await rig.hear()])
    poison = ask(rig, "poison")
    await rig.hear()
    for _ in range(4):
        await restart(rig)
    assert "ran alone" in (await poison).text
    rig.emit(await rig.hear(), [100], "stop")
    assert (await older).status_code == 200


async def test_a_request_that_only_queued_through_many_crashes_is_not_failed(rig):
    running = ask(rig, "running", 100)
    await rig.hear()
    queued = ask(rig, "queued", 100)
    await rig.hear()
    for _ in range(6):
        await restart(rig)
        submit = (await hear_all(rig))[0]
        rig.emit(submit, [100, 101], "length" if submit.max_new_tokens < 100 else None)
    await rig.settle()
    assert not running.done()
    assert not queued.done()
    await rig.post("/abort_request", abort_all=True)
    await rig.crash()
    assert {reply.status_code for reply in await asyncio.gather(running, queued)} == {200}


async def test_an_abort_that_crosses_the_end_of_a_trial_is_not_replayed(rig):
    reply = ask(rig, "a")
    for _ in range(2):
        await rig.hear()
        await restart(rig)
    submit = await rig.hear()
    await rig.post("/abort_request", rid="a")
    assert await rig.hear() == AbortRequest(submit.key)
    rig.emit(submit, [100, 101], "length")
    assert (await reply).json()["meta_info"]["finish_reason"] == {"type": "abort"}
    assert await hear_all(rig) == []


async def test_crashes_during_a_pause_are_held_against_nobody(rig):
    reply = ask(rig, "a")
    submit = await rig.hear()
    rig.tell(paused=True)
    for _ in range(4):
        await restart(rig)
        rig.tell(receipts=[CommandResult((await rig.hear()).ticket)], paused=True)
        assert await rig.hear() == submit
    rig.emit(submit, [100], "stop")
    assert (await reply).status_code == 200
