"""Writes the pages of the reference that follow from the code. Usage: python docs/generate.py"""

import argparse
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import fields
from pathlib import Path

from jaxserve import cli
from jaxserve.config import EngineArgs
from jaxserve.config.vllm import RULES, as_flag
from jaxserve.config.vllm_table import IGNORED, IGNORED_VALUES, REFUSED, RENAMED, SYNONYMS

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "`python docs/generate.py` writes this page from the code."
ENGINE_GROUPS = {option.metadata["group"] for option in fields(EngineArgs)}


def table(header: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    lines = [f"| {left} | {right} |\n" for left, right in [header, *rows]]
    lines.insert(1, "|---|---|\n")
    return "".join(lines)


def flag_row(action: argparse.Action) -> tuple[str, str]:
    names = ", ".join(f"`{name}`" for name in action.option_strings if not name.startswith("--no-"))
    value = str(action.metavar or action.dest.upper()).replace(",", ", ")
    if action.nargs != 0:
        names += f" `{value} ...`" if action.nargs == "+" else f" `{value}`"
    meaning = (action.help or "") % vars(action)
    return names.strip(), re.sub(r"([*$])", r"\\\1", meaning)


def flag_rows(actions: Iterable[argparse.Action]) -> list[tuple[str, str]]:
    shown = [action for action in actions if action.help != argparse.SUPPRESS]
    return [flag_row(action) for action in shown if action.dest not in ("help", "config")]


def own_rows(parser: cli.Parser, shared: Container[tuple[str, str]] = ()) -> list[tuple[str, str]]:
    actions = [action for title, group in parser.groups.items() if title not in ENGINE_GROUPS for action in group]
    return [row for row in flag_rows(actions) if row not in shared]


def command_sections(name: str, parser: cli.Parser, shared: Container[tuple[str, str]] = ()) -> Iterator[str]:
    if parser.commands:
        alike = [mode for mode, child in parser.commands.items() if "Workload" in child.groups]
        first, *others = (own_rows(parser.commands[mode]) for mode in alike)
        common = [row for row in first if all(row in rows for rows in others)]
        header = f"In {', '.join(alike[:-1])} and {alike[-1]}", "Meaning"
        yield f"## {name}\n\n`{parser.usage}`\n\n{parser.description}\n\n{table(header, common)}"
        for mode, child in parser.commands.items():
            yield from command_sections(f"{name} {mode}", child, common if mode in alike else ())
        return
    about = parser.description
    if parser.groups.keys() & ENGINE_GROUPS:
        about += " It also takes [the engine's flags](#the-engine)."
    yield f"## {name}\n\n`{parser.usage}`\n\n{about}\n\n{table(('Flag', 'Meaning'), own_rows(parser, shared))}"


def flags_page() -> str:
    commands = cli.build_parser().commands
    sections = [
        f"# Flags\n\n{NOTICE} `--no-` turns off a switch that has a default: `--no-standby-core`.\n"
        "[Spelling and `--config` files](../guides/serving.md#options) apply to every flag of the engine.\n",
        "## The engine\n\n`LLM(...)` and `AsyncEngineArgs(...)` take these as keywords, with underscores for dashes.\n",
    ]
    for title, actions in commands["serve"].groups.items():
        if title in ENGINE_GROUPS:
            sections.append(table((title, "Meaning"), flag_rows(actions)))
    for name in sorted(commands, key=lambda name: name != "serve"):
        sections += command_sections(name, commands[name])
    return "\n".join(sections)


def vllm_flag(name: str) -> str:
    passing = [f"as `{as_flag(value[1:])}`" if value[0] == "@" else value for value in RULES[name].harmless]
    exception = f" (unless {' or '.join(passing)})" if passing else ""
    return f"`{as_flag(name)}`{exception}"


def vllm_rows(reasons: Iterable[str]) -> list[tuple[str, str]]:
    return [(why, ", ".join(vllm_flag(name) for name in RULES if RULES[name].reason == why)) for why in reasons]


def vllm_tables() -> dict[str, str]:
    mapped = [(f"`{as_flag(theirs)}`", f"`{as_flag(ours)}`") for theirs, ours in RENAMED.items()]
    for name, values in SYNONYMS.items():
        for theirs, ours in values.items():
            mapped.append((f"`{as_flag(name)} {theirs or repr(theirs)}`", f"`{ours}`" if ours else "The default"))
    ignored_values = [
        (why, f"`{as_flag(name)}` {', '.join(values.split())}") for name, (values, why) in IGNORED_VALUES.items()
    ]
    return {
        "Mapped": table(("vLLM", "jaxserve"), mapped),
        "Refused": table(("Why", "Flags"), vllm_rows(REFUSED)),
        "Accepted with a notice": table(("Why", "Flags"), ignored_values + vllm_rows(IGNORED)),
    }


def vllm_page() -> str:
    opening = f"# vLLM's flags\n\n{NOTICE} It lists the flags of vLLM that are not among [jaxserve's own](flags.md).\n"
    return "\n".join([opening, *(f"## {title}\n\n{rows}" for title, rows in vllm_tables().items())])


PAGES = {REFERENCE / "flags.md": flags_page, REFERENCE / "vllm-flags.md": vllm_page}

if __name__ == "__main__":
    for path, make in PAGES.items():
        path.write_text(make())
