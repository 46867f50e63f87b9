"""Every sampling parameter and prompt logprobs, through real ranks, judged by transformers."""

import logging

import pytest
import regex
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer

from devtools.emulator.device import LateDevice
from devtools.models.oracle import TOLERANCE
from devtools.models.sampling_oracle import contest
from devtools.scripted.engine import scripted, tokens
from devtools.scripted.masks import InlineMasks
from devtools.scripted.trace import Trace
from launcher.config.parser import parse_config
from launcher.job.job import Job
from launcher.worker.assembly import boot_rank
from launcher.worker.hardware import Hardware
from runtime.distributed.world import World
from runtime.observability.markers import MarkerLog
from runtime.protocol.messages import Continue, FlipTo, Pause, SubmitRequest
from runtime.protocol.plan import Sampling
from runtime.scheduler.leader import Leader
from runtime.scheduler.masks import MAX_COMPILING_CALLS
from runtime.scheduler.waiting import MAX_OVERTAKES

END, LENGTH = 258, 24
PATTERN = r"\{([a-f]{2}=[0-9]{1,2};){3,4}\}"
GRAMMAR = LLMatcher.grammar_from_regex(PATTERN)
FEW = tuple((token, 9.0) for token in range(40, 240, 40))  # so that replies repeat themselves

SAMPLINGS = [
    Sampling(0.0, repetition_penalty=1.7, top_logprobs=3),
    Sampling(0.0, presence_penalty=1.0, frequency_penalty=1.5, logit_bias=FEW),
    Sampling(0.9, 0.9, 40, seed=1, min_p=0.05, frequency_penalty=-0.7, repetition_penalty=1.2),
    Sampling(1.5, seed=2, grammar=GRAMMAR, stop_tokens=(END,), presence_penalty=2.0),
    Sampling(seed=3, min_tokens=17, stop_tokens=(END,), logit_bias=((END, 100.0),)),
    Sampling(seed=4),
]


@pytest.fixture(scope="module")
def judge(hybrid, hybrid_oracle):
    tokenizer = Tokenizer.from_file(str(hybrid / "tokenizer.json"))
    letters = {token: tokenizer.decode([token]) for token in range(256)}

    def allowed_after(reply):
        text = tokenizer.decode(reply)
        if regex.fullmatch(PATTERN, text):
            return {END}
        return {t for t in letters if regex.fullmatch(PATTERN, text + letters[t], partial=True)}

    def judge(request):
        submit, reply = request.submit, request.tokens
        prompt, sampling = submit.prompt, submit.sampling
        assert request.finish == ("stop" if sampling.stop_tokens else "length"), request.error
        with torch.no_grad():
            logits = hybrid_oracle.model(torch.tensor([prompt + reply]), use_cache=False).logits[0]
        for index, token in enumerate(reply):
            allowed = allowed_after(reply[:index]) if sampling.grammar else None
            scores = contest(
                logits[len(prompt) + index - 1], sampling, prompt, reply[:index], allowed
            )
            assert scores.max() - scores[token] <= TOLERANCE, (sampling, index)
        rows = logits[:-1].log_softmax(1)
        own = rows[range(len(rows)), (prompt + reply)[1:]].tolist()
        assert request.logprobs == pytest.approx(own[len(prompt) - 1 :], abs=TOLERANCE)
        if submit.wants_prompt_logprobs:
            table, scored = request.prompt_logprobs, range(len(request.prompt_logprobs))
            assert table.ids(scored) == prompt[1:]
            assert table.logprobs(scored) == pytest.approx(own[: len(prompt) - 1], abs=TOLERANCE)
            if top := sampling.top_logprobs:
                ids, values = torch.tensor(table.entries(scored))[:, 1:].unbind(-1)
                for expected in rows.gather(1, ids.long()), rows[: len(ids)].topk(top).values:
                    torch.testing.assert_close(values, expected, atol=TOLERANCE, rtol=0)

    return judge


def order(at):
    """The prompt, the most tokens, and the other fields of a request."""
    sampling = SAMPLINGS[at]
    fields = {"sampling": sampling, "stop_tokens": frozenset(sampling.stop_tokens)}
    length = 30 if sampling.grammar else LENGTH
    return (
        tokens([70, 33, 1, 20, 9, 97][at], at),
        length,
        fields | {"wants_prompt_logprobs": at in (0, 1, 5)},
    )


def start(engine, at):
    prompt, length, fields = order(at)
    return engine.start(prompt, length, **fields)


@scripted
def test_answers_are_the_same_alone_and_in_a_batch_that_flips_in_mid_reply(engine, judge):
    alone = []
    for at in range(len(SAMPLINGS)):
        alone.append(start(engine, at))
        yield from engine.drain()
        judge(alone[-1])
    assert len(alone[4].tokens) == 18 and alone[2].ran_ahead and not alone[3].ran_ahead
    together = []
    for at in 3, 1, 2, 4, 0, 5:  # each arrival flips there and back
        together.append((at, start(engine, at)))
        yield from engine.until(lambda: len(together[-1][1].tokens) >= 2)
    assert not any(request.finish for _, request in together[2:])
    yield from engine.drain()
    assert engine.trace.moves
    for at, request in together:
        judge(request)
        assert request.tokens == alone[at].tokens


@scripted
def test_both_layouts_sample_one_reply_in_turn(engine, judge):
    engine.configure(policy="manual")
    requests = [start(engine, at) for at in range(len(SAMPLINGS))]
    for count, phase in (3, "tp"), (6, "pp"), (10, "tp"), (14, "pp"):
        yield from engine.until(lambda count=count: len(requests[3].tokens) >= count)
        assert (yield from engine.command(FlipTo(phase))) is None
    assert not requests[3].finish
    yield from engine.drain()
    for request in requests:
        judge(request)


@scripted
def test_a_preempted_request_rebuilds_its_penalties_and_its_grammar(engine, judge):
    requests = [start(engine, at) for at in range(len(SAMPLINGS))]
    yield from engine.until(lambda: all(len(each.tokens) >= 5 for each in requests))
    yield from engine.command(Pause("retract"))
    yield from engine.command(Continue())
    yield from engine.drain()
    for request in requests[:4]:
        assert request.attempts[-1].opening.history.reply
    for request in requests:
        judge(request)


@scripted
def test_a_refusal_is_retried_and_a_grammar_with_no_way_on_fails_alone(engine, judge):
    stuck = engine.start(tokens(9), 9, sampling=Sampling(grammar='start: "abc"'))
    requests = [start(engine, at) for at in (3, 2)]
    yield from engine.until(lambda: len(requests[0].tokens) >= 5)
    engine.plant(1, "state", requests[0].attempts[0].slot, "missing")
    yield from engine.drain()
    assert len(requests[0].attempts) == 2
    assert (len(stuck.tokens), stuck.finish) == (3, "error") and "no token can" in stuck.error
    assert not stuck.retryable
    for request in requests:
        judge(request)


@scripted
def test_a_mask_that_is_late_delays_only_its_own_request(engine, judge):
    """Under the strict policy, where a stream's turn keeps prompts waiting."""
    stream = start(engine, 3)
    yield from engine.until(lambda: len(stream.tokens) >= 3)
    unborn, leaver = start(engine, 3), start(engine, 3)
    engine.masks.withheld |= {each.submit.key for each in (stream, unborn, leaver)}
    for at in 5, 2:
        other = start(engine, at)
        yield from engine.finish(other)
        judge(other)
    assert len(stream.tokens) <= 4 and not unborn.attempts
    engine.abort(leaver)
    engine.masks.withheld.clear()
    yield from engine.drain()
    judge(stream)
    assert unborn.tokens == stream.tokens and not leaver.attempts and not engine.masks.open


@scripted
def test_only_so_many_calls_compile_at_once_and_plain_requests_pass_the_rest(engine, judge):
    prompt, _, fields = order(3)
    requests = [engine.start(prompt, 1, **fields) for _ in range(MAX_COMPILING_CALLS + 3)]
    engine.masks.withheld |= {each.submit.key for each in requests}
    plain = start(engine, 5)
    yield from engine.finish(plain)
    assert len(engine.masks.open) == MAX_COMPILING_CALLS
    engine.masks.withheld.clear()
    yield from engine.drain()
    assert {len(each.tokens) for each in requests} == {1}


@scripted
def test_endless_grammars_of_a_higher_priority_keep_none_from_compiling(engine, judge):
    prompt, _, fields = order(3)
    compiling = []

    def add_urgent():
        compiling.append(engine.start(prompt, 1, priority=1, **fields))
        engine.masks.withheld.add(compiling[-1].submit.key)

    for _ in range(MAX_COMPILING_CALLS + 1):
        add_urgent()
    low = engine.start(prompt, 1, **fields)
    for _ in range(2 * MAX_OVERTAKES):
        add_urgent()
        engine.masks.withheld.remove((urgent := compiling.pop(0)).submit.key)
        yield from engine.finish(urgent)
        yield from engine.finish(engine.start(prompt, 1))
    assert low.tokens
    engine.masks.withheld.clear()
    yield from engine.drain()


@scripted
def test_calls_of_many_slow_grammars_do_not_keep_another_from_compiling(engine, judge):
    prompt, _, fields = order(3)
    for call in range(100, 100 + MAX_COMPILING_CALLS):
        _, slow = (engine.start(prompt, 1, call=call, **fields) for _ in range(2))
        engine.masks.withheld.add(slow.submit.key)
    other = start(engine, 3)
    yield from engine.finish(other)
    judge(other)
    engine.masks.withheld.clear()
    yield from engine.drain()


class LateHardware(Hardware):
    def device(self, local_rank):
        return LateDevice(0, lambda _: None)


def test_a_token_still_on_the_device_is_awaited_only_by_rows_that_need_it(
    hybrid, judge, tmp_path, monkeypatch
):
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("launcher.worker.assembly.usable_cores", lambda: [frozenset()])
    flags = "--model m --dtype float32 --max-running-requests 6 --max-total-tokens 1024"
    job = Job(parse_config(flags.split()), str(hybrid), str(tmp_path))
    rank = boot_rank(job, LateHardware(0, "cpu"), World(0, 1, tmp_path))
    executor, leader, trace = (
        rank.executor,
        Leader(rank.settings, MarkerLog(logging.getLogger())),
        Trace(),
    )
    masks = InlineMasks(leader, hybrid, job.checkpoint.spec.vocabulary)
    heard, remember = [], executor.plan_checker.remember
    monkeypatch.setattr(executor.plan_checker, "remember", lambda *it: heard.append(remember(*it)))

    def run(*which):
        """Returns how often a launch waited for the step before it."""
        for at in which:
            key, (prompt, length, fields) = len(trace.requests), order(at)
            submit = SubmitRequest(key, str(key), prompt, length, **fields)
            leader.receive(submit)
            trace.note_submit(submit)
        waits = 0
        while True:
            while plan := masks.plan(0.0):
                before = len(heard)
                executor.launch(plan)
                waits += len(heard) - before
            if not executor.unfinished:
                return waits
            leader.commit(executor.finish())
            for output in update.outputs if (update := leader.take_update()) else ():
                trace.note_output(output)

    assert run(4, 5) == 0
    assert run(0, 1, 2, 4, 5) >= LENGTH - 2  # the first decode step has its token
    run(*range(len(SAMPLINGS)))
    assert not leader.stats().refusals
    for request in trace.requests:
        judge(request)
