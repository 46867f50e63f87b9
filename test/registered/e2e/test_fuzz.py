"""Schemathesis against the server's own OpenAPI document, beside a greedy stream."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from devtools.rigs.server import Server

FLAGS = "--pp 2 --flip-policy strict --dtype float32 --context-length 192 --admin-api-key admin"
CONTROL = "^/(phase_flip|abort_request|pause_generation|continue_generation|flush_cache)$"
# At random, these nearly always get a body refused.
DELICATE = {
    *("rid", "logit_bias", "min_tokens", "min_new_tokens", "top_logprobs", "input_ids"),
    *("response_format", "json_schema", "regex", "structured_outputs", "tools", "tool_choice"),
    *("guided_json", "guided_regex", "guided_choice", "tool_calls", "chat_template_kwargs"),
}


def narrowed(schema):
    """For an `object_hook`: a schema of which most instances reach the ranks."""
    if isinstance(properties := schema.get("properties"), dict) and schema.get("type") == "object":
        kept = {name: each for name, each in properties.items() if name not in DELICATE}
        return schema | {"properties": kept, "additionalProperties": False}
    if schema.get("type") == "integer":
        return schema | {"minimum": max(schema.get("minimum", 0), 0), "maximum": 4}
    return schema


def fuzz(server, folder, *flags, hook=None):
    document = json.loads(server.http.get("/openapi.json").text, object_hook=hook)
    (folder / "openapi.json").write_text(json.dumps(document))
    program = Path(sys.executable).with_name("schemathesis")
    command = [program, "run", "openapi.json", "--url", server.url]
    command += ["--checks", "not_a_server_error", "--seed", "0", "--generation-database", "none"]
    command += ["--suppress-health-check", "all", "--request-timeout", "120", *flags]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
    print(run.stdout[run.stdout.rindex("Test cases") :].strip())


def fuzz_as_a_client(server, folder):
    """Without the admin key, the fuzzer cannot pause or abort anybody's stream."""
    fuzz(server, folder, "--max-examples", "40")
    flags = "--max-examples 60 --mode positive --phases fuzzing --include-path-regex"
    fuzz(server, folder, *flags.split(), "completions|generate$|messages$|responses", hook=narrowed)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_no_body_gets_a_5xx_or_disturbs_a_greedy_stream(hybrid, hybrid_oracle, tmp_path):
    with Server(hybrid, *FLAGS.split()) as server, ThreadPoolExecutor(1) as pool:
        fuzzing = pool.submit(fuzz_as_a_client, server, tmp_path)
        answers = []
        while not fuzzing.done():
            start = len(answers) % 8
            *_, answer = server.stream(list(range(start, start + 40)), 100)
            answers.append(answer)
        fuzzing.result()
        ended = server.metric("e2e_request_latency_seconds_count")
        print(f"{ended - len(answers):.0f} fuzzed choices ran beside {len(answers)} streams")
        assert ended > len(answers) + 100, "hardly any of the fuzzer's requests ran"

        server.http.headers["Authorization"] = admin = "Bearer admin"
        fuzz(server, tmp_path, "-H", f"Authorization: {admin}", "--include-path-regex", CONTROL)
        server.post("/continue_generation")
        answers.append(server.generate(answers[0].prompt, 100))
        for answer in answers:
            assert len(answer.tokens) == 100
            hybrid_oracle.check(answer.prompt, answer.tokens, answer.logprobs)
        assert "Traceback" not in server.log
        assert server.metric("restarts_total") == server.metric("resume_refusals_total") == 0
