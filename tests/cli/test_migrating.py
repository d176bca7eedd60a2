"""The pages about vLLM stay in step with the code. `python docs/generate.py` writes their tables."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from docs.generate import vllm_tables
from jaxserve.config import EngineArgs, ServerArgs
from jaxserve.config.vllm import RULES
from jaxserve.config.vllm_table import IGNORED, IGNORED_VALUES, REFUSED, RENAMED, SHORT_FLAGS, SYNONYMS

DOCS = Path(__file__).parents[2] / "docs"
TABLES = DOCS / "reference/vllm-flags.md"
GUIDE = DOCS / "guides/migrating.md"
SERVER = {field.name for field in fields(ServerArgs)}
DECLARED = SERVER | {field.name for field in fields(EngineArgs)}


@pytest.mark.parametrize("title", vllm_tables())
def test_the_page_holds_each_table_as_the_code_has_it(title):
    section = TABLES.read_text().partition(f"## {title}\n")[2].partition("\n#")[0]
    assert "".join(re.findall(r"^\|.*\n", section, re.MULTILINE)) == vllm_tables()[title]


def test_every_flag_that_the_page_names_exists():
    text = GUIDE.read_text() + TABLES.read_text()
    named = {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)", text)}
    assert named - DECLARED - set(RULES) == {"config", "headless"}


def test_the_table_lists_each_option_once_and_none_that_is_declared():
    listed = [word for table in (IGNORED, REFUSED) for row in table.values() for word in row.split()]
    assert len(listed) + len(RENAMED) == len(RULES)
    assert {RULES[name].reason for name in DECLARED & set(RULES)} == {"Only `jaxserve serve` has a use for it."}
    targets = {name.partition(".")[0] for name in [*RENAMED.values(), *SHORT_FLAGS.values()]}
    assert targets <= DECLARED | set(RULES) and {*SYNONYMS, *IGNORED_VALUES} <= DECLARED
