"""NGRAM speculation on SmolLM2: where a reply copies its prompt, and where it does not.

Two servers take turns on each prompt, and swap places each round.
"""

import json
import time
from statistics import geometric_mean, median

from devtools.rigs.server import SMOLLM, Server
from launcher.worker.cores import processor_name

ROUNDS, TOKENS = 4, 128

_CODE = """def total_price(items, tax_rate):
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
        else:
            print("Skipping an item with no quantity:", item.name)
    shipping = 0 if total > 100 else 7.5
    total = total + shipping
    return round(total * (1 + tax_rate), 2)"""
_LETTER = (
    "Dear Ms Okafor, thank you for your order of 14 March. The twelve oak shelves left our "
    "workshop on Monday and should reach you within five working days. Please check each parcel "
    "before you sign for it, and tell the driver about any damage. The brackets and screws are "
    "in a separate box, together with a sheet of instructions. If anything is missing, reply to "
    "this letter and we will send it at no charge."
)
_RECORD = """{"name": "Harbour Library", "city": "Bergen", "floors": 3, "open": true,
 "rooms": [{"id": 101, "use": "reading", "seats": 48}, {"id": 204, "use": "music", "seats": 12},
 {"id": 305, "use": "archive", "seats": 6}], "phone": "555 0134", "founded": 1962}"""
TASKS = {
    "copy and edit": [
        f"Rewrite this code, renaming total_price to order_cost:\n\n```python\n{_CODE}\n```",
        f"Repeat this letter exactly, but change Monday to Friday:\n\n{_LETTER}",
        f"Repeat this JSON exactly, but change the city to Oslo:\n\n```json\n{_RECORD}\n```",
    ],
    "free chat": [
        "Why is the sky blue, and why are sunsets red?",
        "Write a short story about a lighthouse keeper.",
        "What should I think about before I adopt a dog?",
    ],
}


def _decode_rate(server: Server, prompt: str) -> tuple[float, str]:
    """From the first event that brings text, which is one token, to the end."""
    body = {
        "model": SMOLLM,
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": TOKENS,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    first, text, count = None, "", 0
    with server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                for choice in event["choices"]:
                    text += choice["delta"].get("content") or ""
                first = first or (time.perf_counter() if text else None)
                count = (event.get("usage") or {}).get("completion_tokens", count)
    assert first is not None
    return (count - 1) / (time.perf_counter() - first), text


def report() -> None:
    print(f"NGRAM against none, SmolLM2, --pp 2, one stream, on {processor_name()}\n")
    print("| task | plain, tokens/s | NGRAM | ratio | by prompt | accepted | same text |")
    print("|---|---|---|---|---|---|---|")
    with (
        Server(SMOLLM, "--pp", "2") as plain,
        Server(SMOLLM, "--pp", "2", "--speculative-algorithm", "NGRAM") as drafting,
    ):
        for task, prompts in TASKS.items():
            before = _drafts(drafting)
            rates: dict[Server, list[float]] = {plain: [], drafting: []}
            same = 0
            for prompt in prompts:
                for number in range(ROUNDS):
                    texts = set()
                    for server in (plain, drafting)[:: 1 if number % 2 else -1]:
                        rate, text = _decode_rate(server, prompt)
                        rates[server].append(rate)
                        texts.add(text)
                    same += len(texts) == 1
            ratios = [b / a for a, b in zip(rates[plain], rates[drafting], strict=True)]
            each = [median(ratios[at : at + ROUNDS]) for at in range(0, len(ratios), ROUNDS)]
            accepted, drafted = (b - a for a, b in zip(before, _drafts(drafting), strict=True))
            print(
                f"| {task} | {median(rates[plain]):.0f} | {median(rates[drafting]):.0f} | "
                f"{geometric_mean(each):.2f} | {', '.join(f'{ratio:.2f}' for ratio in each)} | "
                f"{accepted:.0f} of {drafted:.0f} | {same} of {len(ratios)} |"
            )


def _drafts(server: Server) -> tuple[float, float]:
    return server.metric("spec_accepted_tokens_total"), server.metric("spec_draft_tokens_total")
