"""What pydantic and zod emit for ordinary types, against jsonschema and Python's own regular expressions."""

import enum
import json
import re
import uuid
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve import InvalidRequestError, StructuredOutputsParams
from jaxserve.text.grammars.compiler import GrammarCompiler
from jaxserve.text.grammars.constraints import to_lark
from tests.text.dialects import tokenizer_with

TOKENIZER = tokenizer_with(())
COMPILER = GrammarCompiler(TOKENIZER.spellings(), [256])
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
ID = "0b8e6c1e-3c1f-4d0a-9a55-2f1f6f0f7a11"


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


def schema_of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def judge(schema, *, is_strict=True):
    matcher = COMPILER.compile(to_lark(StructuredOutputsParams(json=schema, disable_fallback=is_strict)))

    def accepts(value):
        trial = matcher.deep_copy()
        return trial.consume_tokens(TOKENIZER.encode(json.dumps(value, ensure_ascii=False))) and trial.is_accepting()

    return accepts


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (schema_of(dict[Literal["a"], int]), {"a": 1}, {"b": 1}),
        (schema_of(dict[Literal["a", "b"], int]), {"b": 1}, {"b": "1"}),
        (schema_of(dict[Colour, bool]), {"red": True, "blue": False}, {"green": True}),
        (schema_of(dict[pydantic.constr(max_length=2), int]), {"ab": 1}, {"abc": 1}),
        (schema_of(dict[uuid.UUID, int]), {ID: 1}, {"a": 1}),
        (
            schema_of(dict[Literal["a b", "é.", "<x>"], int]) | {"required": ["é."]},
            {"é.": 1, "<x>": 2, "a b": 3},
            {"a b": 1},
        ),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, -2.5, "1"),
        (schema_of(Path), "a/b.txt", 1),
        (schema_of(bytes), "a", None),
        (schema_of(pydantic.UUID4), ID, ID.replace("-4", "-1")),
        (
            {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
            {},
            {"": 1},
        ),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@example.org", "a..b@example.org"),
        ({"type": "string", "pattern": DECIMAL}, "-1.5", "-."),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
    ],
    ids=range(15),
)
def test_an_ordinary_type_is_enforced_in_full(schema, good, bad):
    jsonschema.validate(good, schema)
    accepts = judge(schema)
    assert accepts(good) and not accepts(bad)


@pytest.mark.parametrize(
    "pattern",
    [
        DECIMAL,
        r"^(?!\.)(?!.*\.\.)[a.]+$",
        r"^(?=.*a)(?=.*\d).{3,}$",
        "^(?!a1)",
        "^(?!a1$).*$",
        r"^(?!.*[-+])",
        "^(?!$)",
    ],
)
def test_a_look_ahead_allows_just_what_python_matches(pattern):
    accepts = judge({"type": "string", "pattern": pattern})

    @settings(max_examples=150)
    @given(st.text("a1.-", max_size=4))
    def check(text):
        assert accepts(text) == bool(re.search(pattern, text))

    check()


@pytest.mark.parametrize(
    ("field", "keyword", "good"),
    [
        (schema_of(set[str]), "uniqueItems", ["a", "b"]),
        ({"type": "string", "pattern": r"(a)\1"}, "pattern", "aa"),
        ({"type": "string", "pattern": "a(?!b)"}, "pattern", "ac"),
        ({"type": "object", "propertyNames": {"format": "email"}}, "propertyNames", {}),
        ({"type": "string", "not": {"const": "a"}}, "not", "b"),
    ],
)
def test_a_keyword_beyond_grammars_is_refused_by_name_only_if_the_schema_is_strict(field, keyword, good, caplog):
    name = f"x{uuid.uuid5(uuid.NAMESPACE_OID, str(field)).hex}"  # The log speaks of each field only once.
    schema = {"properties": {"outer": {"type": "object", "properties": {name: field}}}}
    with pytest.raises(InvalidRequestError, match=f"{keyword} cannot be enforced in the field 'outer.{name}'"):
        judge(schema)
    accepts = judge(schema, is_strict=False)
    assert accepts({"outer": {name: good}}) and not accepts({"outer": {name: 1}})
    assert f"outer.{name}" in caplog.text
