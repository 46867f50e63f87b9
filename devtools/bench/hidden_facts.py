"""A retrieval task: a few facts of one kind hidden in prose, and a question about one of them."""

import re
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from random import Random

from runtime.api.chat.tokenizer import Tokenizer

_OWNERS = (
    "Alice",
    "Bruno",
    "Carmen",
    "David",
    "Elena",
    "Frank",
    "Grace",
    "Hassan",
    "Irene",
    "Jack",
)
_PETS = (
    *("Biscuit", "Pepper", "Mango", "Shadow", "Nugget", "Olive", "Rocket", "Waffles", "Ginger"),
    *("Pickle", "Maple", "Thunder", "Peanut", "Velvet", "Comet", "Noodle", "Hazel", "Bandit"),
)
_KINDS = ("dog", "cat", "parrot", "horse", "rabbit", "turtle")
_FACTS = 3
_NO_LIMIT = 1 << 30


@dataclass(frozen=True)
class Question:
    """A prompt with hidden facts, and the answer to its question."""

    prompt: list[int]
    answer: str


@cache
def _sentences() -> list[str]:
    """The prose of the language reference that comes with Python."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = re.split(r"(?<=\.) (?=[A-Z])", text)
    return [*dict.fromkeys(each for each in found if re.fullmatch(r"[A-Za-z ,;-]{40,200}\.", each))]


def question(tokenizer: Tokenizer, seed: object, length: int) -> Question:
    """A chat of about `length` tokens. The facts are anywhere in the first nine tenths."""
    random, sentences = Random(str(seed)), _sentences()
    start, prose, tokens = random.randrange(len(sentences)), list[str](), 100
    while tokens < length:
        prose.append(sentences[(start + len(prose)) % len(sentences)])
        tokens += len(tokenizer.encode(f" {prose[-1]}", _NO_LIMIT))
    owners, kinds, pets = (random.sample(each, _FACTS) for each in (_OWNERS, _KINDS, _PETS))
    facts = [f"{a}'s {b} is called {c}." for a, b, c in zip(owners, kinds, pets, strict=True)]
    for fact in facts:
        prose.insert(random.randrange(len(prose) * 9 // 10), fact)
    text = f"{' '.join(prose)}\n\nAccording to the text, what is {owners[0]}'s {kinds[0]} called?"
    prompt = tokenizer.encode_chat([{"role": "user", "content": text}], {}, _NO_LIMIT)
    return Question(prompt, pets[0])
