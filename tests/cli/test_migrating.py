"""docs/migrating.md stays in step with the code. Run this file to print the tables that the page should hold."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from jaxserve.config import EngineArgs, ServerArgs
from jaxserve.config.vllm import RULES, as_flag
from jaxserve.config.vllm_table import IGNORED, IGNORED_VALUES, REFUSED, RENAMED, SHORT_FLAGS, SYNONYMS

PAGE = Path(__file__).parents[2] / "docs/migrating.md"
SERVER = {field.name for field in fields(ServerArgs)}
DECLARED = SERVER | {field.name for field in fields(EngineArgs)}


def spelt(name):
    passing = [f"as `{as_flag(value[1:])}`" if value[0] == "@" else value for value in RULES[name].harmless]
    return f"`{as_flag(name)}`" + f" (unless {' or '.join(passing)})" * bool(passing)


def rows_of(table):
    return [(reason, ", ".join(spelt(name) for name in RULES if RULES[name].reason == reason)) for reason in table]


def tables():
    rows = {
        "Mapped": [
            ("vLLM", "jaxserve"),
            *((f"`{as_flag(theirs)}`", f"`{as_flag(ours)}`") for theirs, ours in RENAMED.items()),
            *(
                (f"`{as_flag(name)} {theirs or repr(theirs)}`", f"`{ours}`" if ours else "The default")
                for name, values in SYNONYMS.items()
                for theirs, ours in values.items()
            ),
        ],
        "Refused": [("Why", "Flags"), *rows_of(REFUSED)],
        "Accepted with a notice": [
            ("Why", "Flags"),
            *(
                (why, f"`{as_flag(name)}` {', '.join(values.split())}")
                for name, (values, why) in IGNORED_VALUES.items()
            ),
            *rows_of(IGNORED),
        ],
    }
    return {
        title: "".join(f"| {a} | {b} |\n" + "|---|---|\n" * (row == 0) for row, (a, b) in enumerate(table))
        for title, table in rows.items()
    }


@pytest.mark.parametrize("title", tables())
def test_the_page_holds_each_table_as_the_code_has_it(title):
    section = PAGE.read_text().partition(f"### {title}\n")[2].partition("\n#")[0]
    assert "".join(re.findall(r"^\|.*\n", section, re.MULTILINE)) == tables()[title]


def test_every_flag_that_the_page_names_exists():
    named = {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)", PAGE.read_text())}
    assert named - DECLARED - set(RULES) == {"config", "headless", "help"}


def test_the_table_lists_each_option_once_and_none_that_is_declared():
    listed = [word for table in (IGNORED, REFUSED) for row in table.values() for word in row.split()]
    assert len(listed) + len(RENAMED) == len(RULES)
    assert {RULES[name].reason for name in DECLARED & set(RULES)} == {"Only `jaxserve serve` has a use for it."}
    targets = {name.partition(".")[0] for name in [*RENAMED.values(), *SHORT_FLAGS.values()]}
    assert targets <= DECLARED | set(RULES) and {*SYNONYMS, *IGNORED_VALUES} <= DECLARED


if __name__ == "__main__":
    print(*(f"### {title}\n\n{table}" for title, table in tables().items()), sep="\n")
