"""The entry point of `flipserve plan`."""

import json
from collections.abc import Sequence

from launcher.tools.plan.answer import answer
from launcher.tools.plan.flags import parse_question
from launcher.tools.plan.text import render


def main(arguments: Sequence[str]) -> int:
    """Raises BootError for bad input, and for layouts that do not fit."""
    question = parse_question(arguments)
    found = answer(question)
    print(json.dumps(found, indent=2) if question.json else render(found))
    return 0
