"""A small few-shot evaluation whose prompts overlap in part, as a benchmark suite's do."""

import pytest
from transformers import PreTrainedTokenizerFast

from devtools.rigs.load import ask_together, check_answers
from devtools.rigs.server import SMOLLM, Server

SHOTS = [
    ("What is the capital of Spain?", "Madrid"),
    ("How many days are there in a week?", "Seven"),
    ("What colour do blue and yellow make?", "Green"),
    ("Which animal is known for its trunk?", "The elephant"),
    ("What do bees make?", "Honey"),
    ("Which season follows winter?", "Spring"),
]
PREFIXES = [(0, 1, 2, 3), (0, 1, 2, 4), (0, 1, 5), (5, 0, 1)]
QUESTIONS = [
    "What is the capital of Italy?",
    "What is the capital of Japan?",
    "Which planet is closest to the sun?",
    "What is frozen water called?",
]


@pytest.mark.soak
def test_overlapping_few_shot_prompts_are_right_with_small_chunks_and_flips(smollm_oracle):
    texts = [
        "Answer each question briefly.\n\n"
        + "".join("Question: {}\nAnswer: {}\n\n".format(*SHOTS[shot]) for shot in prefix)
        + f"Question: {question}\nAnswer:"
        for question in QUESTIONS
        for prefix in PREFIXES
    ]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOLLM)
    prompts = tokenizer(texts).input_ids
    flags = "--pp 3 --flip-policy strict --dtype float32 --chunked-prefill-size 12 --canary"
    with Server(SMOLLM, *flags.split()) as server:
        # The second half finds the prefixes in both layouts.
        answers = ask_together(server, prompts[:8], 5) + ask_together(server, prompts[8:], 5)
        assert server.metric("pool_slots", state="twin") > 0
        assert server.metric("resume_refusals_total") == 0
    check_answers(smollm_oracle, answers)
    assert all(answer.cached_tokens >= 48 for answer in answers[8:])
    assert sum(answer.cached_tokens for answer in answers[:8]) >= 4 * 48
    assert all("Rome" in tokenizer.decode(answer.tokens) for answer in answers[:4])
