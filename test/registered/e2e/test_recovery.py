"""Real ranks die and hang, and clients see only a pause."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from devtools.rigs.load import check_answers, random_prompts
from devtools.rigs.saboteur import LATE_POISON, LATE_TOKEN, POISON, SabotagedServer
from devtools.rigs.server import Server, wait_until

TOKENS = 2 * LATE_TOKEN
SLACK_SECONDS = 10  # for a busy machine; an idle one needs a twentieth of the timeout


@pytest.fixture(scope="module")
def server(hybrid):
    flags = "--pp", "2", "--flip-policy", "strict", "--dtype", "float32", "--watchdog-timeout", "3"
    with SabotagedServer(hybrid, *flags) as server:
        yield server
        assert server.metric("resume_refusals_total") == 0


def streamed(server, prompt, sampling=None):
    *_, answer = server.stream(prompt, TOKENS, sampling)
    assert len(answer.tokens) == TOKENS
    return answer


def wait_for_the_watchdog(server, timeout):
    """From a fault that has just happened. Seeing the fault late only shortens the wait."""
    began = time.monotonic()
    wait_until(lambda: server.health() == 503, "/health to fail")
    assert time.monotonic() - began < timeout + SLACK_SECONDS


def through_a_fault(server, prompts, rank, number, moment):
    pids, restarts = server.pids(), server.metric("restarts_total")
    server.order(rank, number, moment)
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda prompt: streamed(server, prompt), prompts)
        wait_until(lambda: server.obeyed, "the fault")
        wait_for_the_watchdog(server, timeout=3)
        answers = list(answers)
    assert server.health() == 200
    assert server.metric("restarts_total") > restarts
    assert set(pids).isdisjoint(server.pids())
    server.wait_until_idle()
    return answers


@pytest.mark.parametrize("rank", [0, 1], ids=["leader", "follower"])
@pytest.mark.parametrize(
    "number",
    # The tests below kill each of the ranks too.
    [pytest.param(signal.SIGKILL, marks=pytest.mark.soak), signal.SIGSTOP],
    ids=["dies", "hangs"],
)
def test_when_a_rank_is_lost_health_fails_and_streams_go_on(server, hybrid_oracle, rank, number):
    prompts = random_prompts((rank, number), [3, 40, 150])
    check_answers(hybrid_oracle, through_a_fault(server, prompts, rank, number, "decode"))


def test_a_death_between_the_moves_of_a_flip_changes_no_answer(server, hybrid_oracle):
    epoch = server.get("/phase")["epoch"]
    prompts = random_prompts("flip", [70, 100])
    check_answers(hybrid_oracle, through_a_fault(server, prompts, 1, signal.SIGKILL, "flip"))
    assert server.get("/phase")["epoch"] > epoch


def test_a_death_while_a_turn_returns_changes_no_later_answer(server, hybrid_oracle):
    [prompt], restarts = random_prompts("ahead", [70]), server.metric("restarts_total")
    server.order(1, signal.SIGKILL, "ahead")
    answers = [streamed(server, prompt)]
    wait_until(lambda: server.metric("restarts_total") > restarts, "the restart")
    for _ in range(2):
        answers.append(streamed(server, answers[-1].prompt + answers[-1].tokens))
    check_answers(hybrid_oracle, answers)
    assert answers[-1].cached_tokens and server.metric("pool_slots", state="twin")


def test_a_seeded_sample_and_its_usage_are_unchanged_by_a_kill(server):
    [prompt], sampling = random_prompts("seeded", [70]), {"temperature": 1.5, "seed": 7}
    greedy, undisturbed = streamed(server, prompt), streamed(server, prompt, sampling)
    assert greedy.tokens != undisturbed.tokens
    server.order(0, signal.SIGKILL, "decode")
    replayed = streamed(server, prompt, sampling)
    assert server.obeyed
    assert replayed.tokens == undisturbed.tokens
    assert replayed.cached_tokens == undisturbed.cached_tokens == 64


def test_a_request_that_crashes_the_ranks_is_failed_and_the_others_finish(server, hybrid_oracle):
    restarts = server.metric("restarts_total")
    with ThreadPoolExecutor() as pool:
        poison = pool.submit(server.http.post, "/generate", json={"text": "x", "rid": POISON})
        # Those that join during the restart are replayed beside it, and so share its next crash.
        wait_until(lambda: server.health() == 503, "the first crash")
        prompts = random_prompts("bystanders", [9, 50])
        check_answers(hybrid_oracle, pool.map(lambda prompt: streamed(server, prompt), prompts))
    assert poison.result().status_code == 500
    assert "while it ran alone" in poison.result().text
    assert server.metric("restarts_total") >= restarts + 4
    assert server.health() == 200


@pytest.mark.soak
def test_a_request_that_crashes_the_ranks_late_in_each_replay_is_failed(server, hybrid_oracle):
    restarts = server.metric("restarts_total")
    params = {"max_new_tokens": 80, "ignore_eos": True}
    body = {"text": "x", "rid": LATE_POISON, "sampling_params": params}
    with ThreadPoolExecutor() as pool:
        poison = pool.submit(server.http.post, "/generate", json=body)
        wait_until(lambda: server.health() == 503, "the first crash")
        prompts = random_prompts("late bystanders", [9, 50])
        check_answers(hybrid_oracle, pool.map(lambda prompt: streamed(server, prompt), prompts))
    assert poison.result().status_code == 500
    assert "while it ran alone" in poison.result().text
    assert server.metric("restarts_total") <= restarts + 8


@pytest.mark.soak
def test_a_restart_with_a_little_less_memory_keeps_the_context(hybrid):
    server = SabotagedServer(hybrid, "--pp", "2", "--flip-policy", "strict", "--dtype", "float32")
    server.leave_free(20 << 20)
    with server:
        assert "the KV pool limits the context" in server.log
        context = server.get("/server_info")["context_length"]
        server.leave_free(19 << 20)
        server.order(0, signal.SIGKILL, "decode")
        streamed(server, [5] * (context - TOKENS))
        assert server.obeyed
        assert server.get("/server_info")["context_length"] == context


def test_an_idle_hang_is_noticed_and_a_manual_phase_and_a_pause_survive_it(hybrid, hybrid_oracle):
    flags = "--pp", "2", "--flip-policy", "manual", "--dtype", "float32", "--watchdog-timeout", "2"
    with Server(hybrid, *flags) as server:
        server.post("/phase_flip", direction="pp_to_tp")
        server.post("/pause_generation")
        os.kill(server.pids()[1], signal.SIGSTOP)
        wait_for_the_watchdog(server, timeout=2)
        wait_until(lambda: server.health() == 200, "the restart")
        assert server.get("/phase").items() >= {"phase": "tp", "paused": True}.items()
        server.post("/continue_generation")
        check_answers(hybrid_oracle, [streamed(server, [5, 6, 7])])
        assert server.metric("computed_tokens_total", phase="pp") == 0


@pytest.mark.soak
def test_ranks_that_never_boot_again_fail_the_requests_and_end_the_server(hybrid, tmp_path):
    # Python runs this at the start of every process, so a broken boot costs no import of torch.
    broken = tmp_path / "broken"
    (tmp_path / "sitecustomize.py").write_text(
        f"import os\nif os.path.exists({str(broken)!r}):\n    os._exit(3)\n"
    )
    with Server(hybrid, "--watchdog-timeout", "1", env={"PYTHONPATH": str(tmp_path)}) as server:
        broken.touch()
        os.kill(server.pids()[0], signal.SIGKILL)
        wait_until(lambda: server.health() == 503, "/health to fail")
        reply = server.http.post("/generate", json={"text": "x"})
        assert reply.status_code == 503
        assert "5 restarts in a row made no progress" in reply.text
        assert server.process.wait(60) == 1
        assert server.log.splitlines()[-1].startswith("error: 5 restarts in a row")
        assert "Traceback" not in server.log
