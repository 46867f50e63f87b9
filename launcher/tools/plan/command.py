"""The entry point of `flipserve plan`."""

import json
from collections.abc import Sequence

from launcher.tools.plan.answer import answer
from launcher.tools.plan.flags import parse_query
from launcher.tools.plan.text import render


def main(arguments: Sequence[str]) -> int:
    """Raises BootError for bad input, and for layouts that do not fit."""
    query = parse_query(arguments)
    found = answer(query)
    print(json.dumps(found, indent=2) if query.json else render(found))
    return 0
