"""A random model under grammars: whatever it would like to say, it says what the grammar allows."""

import json
import re

import jsonschema
import pytest

from jaxserve import (
    LLM,
    GuidedDecodingParams,
    InvalidRequestError,
    RequestFailedError,
    SamplingParams,
    StructuredOutputsParams,
)
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.engine.admission.admission import Admission
from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.files.model_files import ModelFiles
from tests.engine.schemas import varied_models
from tests.engines import TINY, greedy, random_prompts, stats_of, tokens_of
from tests.tiny_model import EOS_IDS

PROMPT = [50, 60]
BITS = {"type": "array", "items": {"enum": [0, 1]}, "minItems": 3, "maxItems": 3}


def under(max_tokens=100, seed=0, sampling=None, **constraint):
    wanted = StructuredOutputsParams(**constraint)
    return SamplingParams(max_tokens=max_tokens, seed=seed, structured_outputs=wanted, **sampling or {})


def choices_of(llm, params):
    return llm.generate(PROMPT, params, use_tqdm=False)[0].outputs


@pytest.fixture(scope="module")
def token(tiny_llm):
    return lambda text: tiny_llm._front.admission.tokenizer("").encode(text)[0]


@pytest.fixture(scope="module")
def brief(token):
    """A random model has no wish to close a string or a list."""
    return {"logit_bias": {token('"'): 6, token("}"): 5, token("]"): 3, token(","): 3}}


def test_every_output_that_finishes_validates_over_210_schemas(tiny_llm, brief):
    models = varied_models(210)
    params = [under(json=model, seed=seed, sampling=brief) for seed, model in enumerate(models)]
    outputs = tiny_llm.generate([PROMPT] * len(models), params, use_tqdm=False)
    assert [output.error for output in outputs] == [None] * len(models)
    finished = [(m, o.outputs[0]) for m, o in zip(models, outputs, strict=True) if o.outputs[0].finish_reason == "stop"]
    assert len(finished) > 0.9 * len(models)
    for model, choice in finished:
        model.model_validate_json(choice.text)
        jsonschema.Draft202012Validator(model.model_json_schema()).validate(json.loads(choice.text))


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["the", "the fox", 'é"\\\n🦜', "<|end|>"]}, r'the|the fox|é"\\\n🦜|<\|end\|>'),
        ({"regex": r"\d{2}/[a-c]{1,3}"}, r"[0-9]{2}/[a-c]{1,3}"),
        ({"grammar": 'start: "(" start ")" | WORD\nWORD: /[xy]{2}/'}, r"\(*[xy]{2}\)*"),
        ({"grammar": 'root ::= b-a "\\u00e9" [\\u0041-C]\nb-a ::= "a" | "b" b-a'}, r"b*aé[A-C]"),
        ({"json": json.dumps(BITS), "disable_any_whitespace": True}, r"\[[01],[01],[01]\]"),
        ({"json": BITS, "whitespace_pattern": r"\t?"}, r"\[(\t?[01]\t?[,\]]){3}"),
        ({"json": {"type": "object", "properties": {}}, "disable_additional_properties": True}, r"\{\s*\}"),
        ({"json_object": True}, r"(?s)\{.*\}"),
    ],
    ids=str,
)
def test_every_choice_matches_its_constraint_and_stops(tiny_llm, brief, constraint, pattern):
    for choice in choices_of(tiny_llm, under(**constraint, sampling=brief | {"n": 6})):
        assert re.fullmatch(pattern, choice.text)
        assert (choice.finish_reason, choice.token_ids[-1] in EOS_IDS) == ("stop", True)


@pytest.mark.parametrize(("year", "is_leap"), [("2024", True), ("2000", True), ("2023", False), ("1900", False)])
def test_february_has_a_29th_only_in_a_leap_year(tiny_llm, token, year, is_leap):
    schema = {"allOf": [{"type": "string", "format": "date"}, {"pattern": f"^{year}-02-2[89]$"}]}
    (choice,) = choices_of(tiny_llm, under(json=schema, sampling={"logit_bias": {token("9"): 100}}))
    assert choice.text == f'"{year}-02-{28 + is_leap}"'


def test_the_old_spelling_means_the_same(tiny_llm):
    old = SamplingParams(max_tokens=100, seed=0, guided_decoding=GuidedDecodingParams(json=BITS, backend="guidance"))
    assert choices_of(tiny_llm, old) == choices_of(tiny_llm, under(json=BITS))


def test_a_model_that_wants_only_whitespace_still_finishes(tiny_llm, token):
    padding = {"logit_bias": {token(" "): 90, token("\n"): 100}, "temperature": 0}
    (choice,) = choices_of(tiny_llm, under(json=BITS, max_tokens=300, sampling=padding))
    assert (choice.finish_reason, len(json.loads(choice.text))) == ("stop", 3)
    assert choice.text.count(" " * 32) == 6


@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [
        ({}, 2, "stop"),
        ({"min_tokens": 4}, 4, "stop"),
        ({"min_tokens": 50}, 6, "stop"),
        ({"ignore_eos": True}, 6, "stop"),
        ({"ignore_eos": True, "stop_token_ids": [0]}, 2, "stop"),
        ({"stop_token_ids": [1], "logit_bias": {1: 100}}, 2, "stop"),
        ({"logit_bias": dict.fromkeys(EOS_IDS, -100), "top_k": 1}, 6, "stop"),
        ({"max_tokens": 1}, 1, "length"),
    ],
    ids=str,
)
def test_a_stop_comes_no_sooner_than_the_grammar_allows_and_no_later(tiny_llm, options, length, reason):
    options = {"max_tokens": 50, "logit_bias": {0: 100}, "n": 2} | options
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex=r"\d{2,6}"), **options)
    assert [(len(c.text), c.finish_reason) for c in choices_of(tiny_llm, params)] == [(length, reason)] * 2


def test_a_chats_grammar_stands_for_its_constraint_and_may_name_special_tokens(tiny_llm, token):
    def tokens(params, lark):
        front, mailbox = tiny_llm._front, Mailbox()
        front.submit([request := front.admission.admit(PROMPT, params, "framed", lark=lark)], mailbox)
        while not request.is_finished:
            mailbox.wait_blocking()
        return request.choices[0].tokens.tolist()

    assert tiny_llm._front.admission.eos_ids == set(EOS_IDS)
    wrapped = tokens(under(regex="7"), "start: <[1]> /7/")
    assert wrapped[:-1] == [1, token("7")]
    assert tokens(SamplingParams(min_tokens=9), 'start: "7" <[2]>') == [token("7"), 2]


def test_a_grammar_that_meets_a_dead_end_fails_only_its_own_request(tiny_llm):
    others = [greedy(12), under(json=BITS)]
    expected = tokens_of(tiny_llm.generate([PROMPT] * 2, others, use_tqdm=False))
    doomed = under(grammar='start: "123" never\nnever: never "4"')
    failed, *outputs = tiny_llm.generate([PROMPT] * 3, [doomed, *others], use_tqdm=False)
    assert isinstance(failed.error, RequestFailedError) and "no token can continue it" in str(failed.error)
    assert (failed.outputs[0].partial.text, tokens_of(outputs)) == ("123", expected)


def test_outputs_are_the_same_alone_preempted_and_across_faults(tiny_llm, tiny_model, tmp_path, monkeypatch):
    prompts, long = random_prompts(*[50] * 6), BITS | {"minItems": 25, "maxItems": 25}
    params = [under(json=long, seed=seed, sampling={"n": 1 + seed // 3, "presence_penalty": 1}) for seed in range(4)]
    params += [greedy(60), SamplingParams(seed=1, max_tokens=60, ignore_eos=True)]
    alone = [tokens_of(tiny_llm.generate(*pair, use_tqdm=False))[0] for pair in zip(prompts, params, strict=True)]
    faults = FaultFolder(tmp_path)
    for name, value in faults.environment.items():
        monkeypatch.setenv(name, value)
    with LLM(tiny_model, **TINY) as llm:
        faults.add(Fault("step_error", prompt=prompts[0], after_tokens=5))
        faults.add(Fault("segfault", prompt=prompts[1], after_tokens=20))
        assert tokens_of(llm.generate(prompts, params, use_tqdm=False)) == alone
        stats = stats_of(llm)
        assert (+stats.restarts, stats.compiles_while_serving) == ({"step_error": 1, "crash": 1}, 0)
        assert stats.preemptions > 0


def chain_of_references(length):
    return {
        "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)} | {str(length): {}},
        "$ref": "#/$defs/0",
    }


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "regex and json_object"),
        ({"json": "{"}, "a JSON Schema"),
        ({"json": "[]"}, "an object"),
        ({"json": '{"items":' * 101 + "{}" + "}" * 101}, "nested at most 100"),
        ({"json": {"type": "int"}}, "Invalid type: int"),
        ({"json": {"type": "string", "pattern": "([a-z"}}, "unclosed character class"),
        ({"json": {"type": "array", "uniqueItems": True}, "disable_fallback": True}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json": chain_of_references(5000)}, "too long a chain"),
        ({"json_object": True, "whitespace_pattern": " *"}, "bounded"),
        ({"regex": "a", "disable_any_whitespace": True}, "applies to JSON"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a" * 300_000}, "262,144 characters"),
        ({"regex": "a?" * 100_000}, "more than 2 seconds"),
        ({"choice": []}, "choice"),
        ({"choice": ["\ud83e"]}, "surrogates"),
        ({"grammar": "start: start"}, "no token can continue it"),
        ({"grammar": "start: <[301]>"}, "301"),
        ({"grammar": "root ::= missing"}, "'missing' not found"),
        ({"structural_tag": "{}"}, "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_with_its_cause(tiny_llm, constraint, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        choices_of(tiny_llm, under(**constraint))
    assert refusal.value.param == "structured_outputs"


def test_a_constraint_needs_a_tokenizer(tiny_llm, tiny_model):
    admission = Admission(tiny_llm._front.args, ModelFiles.find(tiny_model), tiny_llm._front.info, None, [])
    with pytest.raises(InvalidRequestError, match="structured_outputs needs a tokenizer"):
        admission.admit(PROMPT, under(regex="a"), "0")
