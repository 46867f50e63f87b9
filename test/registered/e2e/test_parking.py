"""Real ranks with little memory lend a layout's weights to the pools, and read them back."""

import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil
import pytest

from devtools.check_log import check_log
from devtools.emulator.collectives import await_no_deadlock
from devtools.model_maker import cached_model
from devtools.models.draft_head import make_drafting_model
from devtools.models.oracle import Oracle
from devtools.rigs.cluster import two_nodes
from devtools.rigs.load import ask_together, check_answers, random_prompts
from devtools.rigs.network import two_hosts
from devtools.rigs.saboteur import SabotagedServer
from devtools.rigs.server import Server, wait_until
from launcher.config.parser import parse_config
from launcher.job.device_memory import DeviceMemory, weight_bytes
from launcher.job.job import Job
from launcher.job.sizing import make_settings

MIB = 1 << 20
FLAGS = "--pp", "2", "--dtype", "float32"


def limited(model, mib, *flags):
    """Weights and pools get so much memory, and every flip seems to pay."""
    server = SabotagedServer(model, *FLAGS, "--mem-fraction-static", str(mib / 1024), *flags)
    server.leave_free(1024 * MIB)
    server.make_flips_pay()
    return server


def fraction(mib):
    return "--mem-fraction-static", str(mib * MIB / psutil.virtual_memory().available)


def in_place(server):
    return int(re.search(r"in place up to ([\d,]+) KV", server.log)[1].replace(",", ""))


def parked(server):
    return server.metric("layout_parked", phase="tp")


def outgrow(server, seed):
    """Stream a reply that begins with both layouts in place, and cannot end so."""
    [prompt] = random_prompts(seed, [in_place(server) - 40])
    *_, answer = server.stream(prompt, 130)
    assert len(answer.tokens) == 130
    return answer


def come_back(server, oracle, seed):
    server.post("/phase_flip", direction="pp_to_tp")
    before = server.metric("computed_tokens_total", phase="tp")
    check_answers(oracle, ask_together(server, random_prompts(seed, [5, 40]), 20))
    assert not parked(server) and not server.metric("resume_refusals_total")
    return server.metric("computed_tokens_total", phase="tp") > before


@pytest.fixture(scope="module")
def server(hybrid):
    with limited(hybrid, 8) as server:
        yield server
        assert check_log(server.log) == []


def test_a_growing_request_parks_a_layout_which_comes_back_and_flips(server, hybrid_oracle):
    answer = outgrow(server, "growth")
    assert parked(server) and server.metric("computed_tokens_total", phase="tp") >= 40
    check_answers(hybrid_oracle, [answer])
    wait_until(lambda: not parked(server), "the layout's return", every=0.1)
    check_answers(hybrid_oracle, [server.generate(random_prompts("back", [200])[0], 40)])
    events = re.findall(
        r"\[flip\] (\w+) .*reason=([a-z]+)|\[layout\] (\w+ phase=tp \w+=[a-z]*)", server.log
    )
    assert [" ".join(each).strip() for each in events[:5]] == [
        "pp_to_tp faster",
        "tp_to_pp parking",
        "park phase=tp reason=growth",
        "unpark phase=tp ms=",
        "pp_to_tp faster",
    ]
    assert not server.metric("preemptions_total") + server.metric("resume_refusals_total")


@pytest.mark.soak
def test_a_prefix_with_twins_is_right_while_a_layout_is_parked_and_after(server, hybrid_oracle):
    come_back(server, hybrid_oracle, "before twins")
    [prompt] = random_prompts("twins", [200])
    answers = [server.generate(prompt, 40)]
    wait_until(lambda: server.metric("pool_slots", pool="kv", state="twin") >= 12, "twins")
    # It extends the prefix, so that it reads those pages and does not evict them.
    [rest] = random_prompts("parks", [in_place(server) - 200])
    answers.append(server.generate(prompt + answers[0].tokens + rest, 3))
    assert parked(server) and come_back(server, hybrid_oracle, "after twins")
    answers.append(server.generate(prompt, 40))
    assert answers[1].cached_tokens >= 192
    check_answers(hybrid_oracle, answers)


@pytest.mark.soak
def test_many_short_requests_and_then_a_long_one_each_use_nine_tenths(hybrid, hybrid_oracle):
    with limited(hybrid, 12) as server:
        off = Job(parse_config(["--model", "m", *FLAGS, "--flip-policy", "off"]), str(hybrid), "")
        budget = 12 * MIB - weight_bytes(off, [0, 1])
        size = make_settings(off, [DeviceMemory([0, 1], False, 1 << 40, 1 << 40)]).block_bytes
        context = server.get("/server_info")["context_length"]
        for lengths, count in ([20] * 64, 40), ([context - 60], 60):
            most = 0
            with ThreadPoolExecutor(64) as pool:
                prompts = random_prompts("budget", lengths)
                answers = [pool.submit(server.generate, prompt, count) for prompt in prompts]
                while not all(answer.done() for answer in answers):
                    metrics = server.http.get("/metrics").text
                    active = re.findall(r'pool_slots{pool="(\w+)",state="active"} (\S+)', metrics)
                    most = max(most, sum(size(name) * float(blocks) for name, blocks in active))
            assert 0.9 * budget < most <= budget
            check_answers(hybrid_oracle, [answer.result() for answer in answers[::8]])


@pytest.mark.soak
@pytest.mark.parametrize("rank", [0, 1], ids=["leader", "follower"])
@pytest.mark.parametrize("moment", ["decode", "parked", "unpark"])
def test_a_rank_that_dies_before_in_or_after_parking_changes_no_answer(
    server, hybrid_oracle, moment, rank
):
    restarts = server.metric("restarts_total")
    server.order(rank, signal.SIGKILL, moment)
    answers = [outgrow(server, (moment, rank))]
    if moment == "unpark":
        stream = server.stream(random_prompts("behind", [9])[0], 600)
        next(stream)
        assert server.http.post("/phase_flip", json={"direction": "pp_to_tp"}).status_code == 503
        answers.append(list(stream)[-1])
        assert len(answers[-1].tokens) == 600
    assert server.obeyed and server.metric("restarts_total") == restarts + 1
    assert parked(server) == (moment != "unpark")
    check_answers(hybrid_oracle, answers)
    assert come_back(server, hybrid_oracle, moment)


def test_parking_works_with_late_copies_graphs_swaps_drafts_and_the_store(hybrid, tmp_path):
    model = make_drafting_model(hybrid, tmp_path / "model")
    env = {"EMULATOR_CARDS": "2", "EMULATOR_RECORDS": str(tmp_path), "EMULATOR_SWAPPED": "0.2"}
    flags = *FLAGS, *fraction(7), "--speculative-algorithm", "NEXTN", "--hicache-size", "0.1"
    flags += "--max-running-requests", "6", "--canary"
    oracle = Oracle(model)
    with Server(model, *flags, env=env, module="devtools.emulator") as server:
        first = outgrow(server, "emulated")
        assert parked(server)
        come_back(server, oracle, "emulated")
        server.post("/flush_cache")
        again = server.generate(first.prompt + first.tokens, 5)
        assert parked(server) and server.metric("cached_tokens_total", tier="host") > in_place(
            server
        )
        check_answers(oracle, [first, again])
        come_back(server, oracle, "again")
        assert server.metric("spec_accepted_tokens_total") and check_log(server.log) == []
        records = await_no_deadlock(tmp_path, 2)
    assert any(call.kind == "replayed" for call in records[0])


@pytest.mark.soak
@pytest.mark.parametrize("anchors", ["float32", "int8"])
def test_chats_go_on_while_a_layout_is_parked_and_called_back_again_and_again(
    hybrid, hybrid_oracle, tmp_path, anchors
):
    env = {"EMULATOR_CARDS": "2", "EMULATOR_RECORDS": str(tmp_path)}
    flags = *FLAGS, *fraction(6), "--anchor-dtype", anchors, "--max-running-requests", "8"
    with Server(hybrid, *flags, "--canary", env=env, module="devtools.emulator") as server:
        done = Event()

        def chat(number):
            answers = []
            while not done.is_set():
                [prompt] = random_prompts((number, len(answers)), [10 + 15 * number])
                answers.append(first := server.generate(prompt, 30))
                answers.append(server.generate(prompt + first.tokens, 10))
            return answers

        def flips():
            return server.http.post("/phase_flip", json={"direction": "pp_to_tp"}).is_success

        # Where the chats' anchors lie is a matter of timing. One that is made while a prompt fills
        # all other slabs, here for a second prompt, lies where the weights belong.
        [filler] = random_prompts("filler", [in_place(server) + 100])
        both = [filler, filler[:2000]]
        server.post("/generate", input_ids=both, sampling_params={"max_new_tokens": 1})
        assert parked(server)
        with ThreadPoolExecutor(3) as pool:
            chats = [pool.submit(chat, number) for number in range(3)]
            try:
                wait_until(flips, "a flip")
                answers = [server.generate(filler[:2000], 10)]
                assert "[anchor] relocate pos=1984 " in server.log
                assert answers[0].cached_tokens == 1984
                for prompt in random_prompts("long", [in_place(server) - 100] * 6):
                    answers.append(server.generate(prompt, 30))
                    wait_until(flips, "a flip")
            finally:
                done.set()
        answers += [answer for each in chats for answer in each.result()]
        assert server.log.count("[layout] unpark") >= 4 and check_log(server.log) == []
        assert any(answer.cached_tokens for each in chats for answer in each.result())
        for answer in answers:
            if anchors == "float32":
                check_answers(hybrid_oracle, [answer])
            else:  # it may have resumed from a rounded state
                rows = hybrid_oracle.logprobs(answer.prompt, answer.tokens)
                found = rows[range(len(rows)), answer.tokens].tolist()
                assert answer.logprobs == pytest.approx(found, abs=0.1)


@pytest.mark.soak
def test_two_nodes_park_together(hybrid, hybrid_oracle):
    with two_hosts() as hosts, two_nodes(hybrid, *FLAGS, *fraction(3), hosts=hosts) as cluster:
        check_answers(hybrid_oracle, [outgrow(cluster.server, "nodes")])
        assert parked(cluster.server)
        come_back(cluster.server, hybrid_oracle, "nodes")


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "mib", "flags"),
    [
        ("tiny-llama", 3, ""),
        ("tiny-hybrid", 7, "--pp 3 --kernel-backend reference --canary"),
        ("tiny-hybrid-moe", 12, "--pp 2 --tp 2 --speculative-algorithm NGRAM"),
    ],
)
def test_other_models_and_kernels_park_too(name, mib, flags):
    model = cached_model(name)
    with limited(model, mib, *flags.split()) as server:
        [prompt] = random_prompts(name, [server.get("/server_info")["context_length"] - 20])
        check_answers(oracle := Oracle(model), [server.generate(prompt, 20)])
        assert parked(server) and come_back(server, oracle, name)
        again = server.generate(prompt, 20)
        check_answers(oracle, [again])
        assert check_log(server.log) == []


@pytest.mark.soak
def test_a_checkpoint_that_has_changed_or_gone_is_not_read_until_it_is_put_back(
    hybrid, hybrid_oracle, tmp_path
):
    model = shutil.copytree(hybrid, tmp_path / "model")
    with limited(model, 6) as server:
        outgrow(server, "changed")
        for file in model.glob("*.safetensors"):
            data = file.read_bytes()
            start = 8 + int.from_bytes(data[:8], "little")
            file.write_bytes(data[:start] + bytes(len(data) - start))
        refused = server.http.post("/phase_flip", json={"direction": "pp_to_tp"})
        assert "could not be read back" in refused.text and "changed since the boot" in server.log
        check_answers(hybrid_oracle, [outgrow(server, "still")])
        for file in model.glob("*.safetensors"):
            file.unlink()
        refused = server.http.post("/phase_flip", json={"direction": "pp_to_tp"})
        assert "could not be read back" in refused.text and "cannot be read again" in server.log
        shutil.copytree(hybrid, model, dirs_exist_ok=True)
        assert come_back(server, hybrid_oracle, "restored") and check_log(server.log) == []


@pytest.mark.soak
def test_auto_serves_a_model_that_fits_only_once_and_says_so(hybrid, hybrid_oracle):
    with limited(hybrid, 3.2) as server:
        assert server.log.count("flips are off") == 1
        assert list(server.get("/phase")["layouts"]) == ["pp"]
        check_answers(hybrid_oracle, ask_together(server, random_prompts("once", [5, 70]), 20))


def test_auto_boots_again_with_one_layout_if_two_run_out_of_memory(hybrid, hybrid_oracle):
    server = SabotagedServer(hybrid, *FLAGS)
    server.run_out_of_memory(layouts=2)
    with server:
        [line] = [line for line in server.log.splitlines() if "flips are off" in line]
        assert "rank 1 ran out of memory" in line and not server.metric("restarts_total")
        assert list(server.get("/phase")["layouts"]) == ["pp"]
        check_answers(hybrid_oracle, ask_together(server, random_prompts("again", [5, 70]), 20))
        assert check_log(server.log) == []


@pytest.mark.soak
@pytest.mark.parametrize(("policy", "layouts", "boots"), [("auto", 1, 2), ("strict", 2, 1)])
def test_a_lack_of_memory_that_no_fallback_helps_ends_the_boot(hybrid, policy, layouts, boots):
    server = SabotagedServer(hybrid, *FLAGS, "--flip-policy", policy)
    server.run_out_of_memory(layouts)
    with pytest.raises(RuntimeError, match="ran out of memory") as caught, server:
        pass
    assert str(caught.value).count("rank 1 loaded") == boots
