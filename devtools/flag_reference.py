"""Rewrites docs/flags.md from the code: python -m devtools.flag_reference"""

import re
from collections import defaultdict
from dataclasses import Field, fields
from pathlib import Path

from launcher.config.foreign_flags import FOREIGN
from launcher.config.parser import placeholder, shown_default
from launcher.config.server_config import ServerConfig, flag_name

PATH = Path(__file__).parent.parent / "docs" / "flags.md"

_HEAD = """\
# Flags

<!-- Written by `python -m devtools.flag_reference`. Change the code, and run that. -->

Look up a flag here, or with `launch_server --help`.

These are the flags of `launch_server` and `flipserve serve`, the keys of a
[`--config` file](operations.md#the-config-file), and the keyword arguments of `Engine`. `_` may
stand for `-` in a name. On the command line, `--no-canary` turns off a file's `canary: true`, and
likewise for every switch.
"""

_FOREIGN_HEAD = """\
## Coming from vLLM or SGLang

Where a flag of theirs means what one of ours does, its name works here, and is listed above. So do
`flipserve serve MODEL`, `-tp`, `-pp`, and `--dtype half` or `float`. The default port is SGLang's;
add `--port 8000` for vLLM's. No flag is ignored: any other stops the launch, and these say why.

| flag | instead |
|---|---|"""


def render() -> str:
    groups = defaultdict(list)
    for each in fields(ServerConfig):
        groups[each.metadata["flag"].group].append(_row(each))
    lines = [_HEAD]
    for group, rows in groups.items():
        lines += [f"## {group.capitalize()}\n", "| flag | value | default | meaning |"]
        lines += ["|---|---|---|---|", *rows, ""]
    lines.append(_FOREIGN_HEAD)
    lines += [
        f"| {_code(', '.join(flags.split()))} | {_code(say)} |" for say, flags in FOREIGN.items()
    ]
    return "\n".join(lines) + "\n"


def _row(field: Field) -> str:
    flag = field.metadata["flag"]
    names = ", ".join([flag_name(field.name), *flag.aliases])
    value = ", ".join(f"`{choice}`" for choice in flag.choices) or placeholder(field)
    return f"| {_code(names)} | {value} | {shown_default(field)} | {_code(flag.help)} |"


def _code(text: str) -> str:
    return re.sub(r"--[a-z][a-z0-9-]*", r"`\g<0>`", text).replace("|", r"\|")


if __name__ == "__main__":
    PATH.write_text(render())
