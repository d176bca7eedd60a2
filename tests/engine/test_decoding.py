"""allowed_token_ids, bad_words and beam search: against transformers, and then with drafts and through faults."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from jaxserve import LLM, BeamSearchParams, InvalidRequestError, RequestFailedError, SamplingParams
from jaxserve import StructuredOutputsParams as Constraint
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.engine.requests.mailbox import Mailbox
from tests.engines import TINY, greedy, random_prompts, stats_of, tokens_of, wait_until
from tests.tiny_model import EOS_IDS

[PROMPT, LONG_PROMPT] = random_prompts(9, 70, seed=5)
WORDS = ["fox", "o", " ab", "ba"]


def spellings(llm, words):
    encode = llm.get_tokenizer().encode
    return [encode(space + word.lstrip(), add_special_tokens=False) for word in words for space in ("", " ")]


def beams_of(output):
    return [sequence.tokens for sequence in output.sequences]


def test_only_allowed_tokens_are_chosen_and_their_logprobs_stay_the_models(tiny_llm, tiny_reference):
    allowed = [0, 31, 32, 77, 300]
    [output] = tiny_llm.generate(PROMPT, greedy(12, allowed_token_ids=allowed, logprobs=2))
    expected = tiny_reference.generate(PROMPT, 12, prefix_allowed_tokens_fn=lambda *_: allowed)
    assert output.outputs[0].token_ids == expected
    assert tiny_reference.errors(output).max() < 1e-3


def test_bad_words_are_avoided_as_transformers_avoids_them(tiny_llm, tiny_reference):
    tokenizer = tiny_llm.get_tokenizer()
    letters = tokenizer.convert_tokens_to_ids(list("abo"))
    options = {"allowed_token_ids": letters, "repetition_penalty": 1.5}
    [free], [bound] = (tiny_llm.generate(PROMPT, greedy(40, bad_words=words, **options)) for words in (None, WORDS))
    expected = tiny_reference.generate(
        PROMPT,
        40,
        prefix_allowed_tokens_fn=lambda *_: letters,
        bad_words_ids=spellings(tiny_llm, WORDS),
        repetition_penalty=1.5,
    )
    assert bound.outputs[0].token_ids == expected != free.outputs[0].token_ids


def test_bans_bind_a_grammar_and_min_tokens_holds_back_only_a_stop_that_has_a_rival(tiny_llm):
    letters = tiny_llm.get_tokenizer().convert_tokens_to_ids(list("ab"))
    params = [
        SamplingParams(structured_outputs=Constraint(regex="[ab]{12}"), bad_words=["aa", "bb"], seed=1),
        SamplingParams(allowed_token_ids=[letters[0], 2], logit_bias={2: 100}, min_tokens=3),
        SamplingParams(allowed_token_ids=[2], min_tokens=3),
    ]
    alternating, held, alone = (output.outputs[0] for output in tiny_llm.generate([PROMPT] * 3, params))
    assert alternating.text in ("ab" * 6, "ba" * 6)
    assert (held.token_ids, alone.token_ids) == ([letters[0]] * 3 + [2], [2])


def test_a_request_that_is_left_no_token_fails_alone(tiny_llm):
    only_a = tiny_llm.get_tokenizer().convert_tokens_to_ids(["a"])
    stuck, other = tiny_llm.generate([PROMPT] * 2, [greedy(allowed_token_ids=only_a, bad_words=["aaa"]), greedy()])
    assert isinstance(stuck.error, RequestFailedError) and "no token may come next" in str(stuck.error)
    assert (stuck.outputs[0].partial.text, other.error) == ("aa", None)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"allowed_token_ids": []}, "one or more token ids"),
        ({"allowed_token_ids": [301]}, "allowed_token_ids must be an integer from 0 to 300"),
        ({"bad_words": "fox"}, "bad_words must be a list"),
        ({"bad_words": [""]}, "texts of 1 to 256"),
        ({"bad_words": ["a"], "allowed_token_ids": [67]}, "forbid every one"),
    ],
)
def test_bans_that_cannot_work_are_refused(tiny_llm, options, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        tiny_llm.generate(PROMPT, SamplingParams(**options))


@pytest.mark.parametrize(("width", "length_penalty"), [(1, 1.0), (3, 1.0), (4, 0.0), (5, 2.0)])
def test_beams_and_their_scores_are_those_of_transformers(tiny_llm, tiny_reference, width, length_penalty):
    allowed = [*EOS_IDS, *range(50, 60)]  # So few that beams end at many lengths.
    params = BeamSearchParams(width, 14, length_penalty=length_penalty, allowed_token_ids=allowed)
    for prompt, output in zip((PROMPT, LONG_PROMPT), tiny_llm.beam_search([PROMPT, LONG_PROMPT], params), strict=True):
        expected = tiny_reference.model.generate(
            torch.tensor([prompt]),
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=14,
            do_sample=False,
            length_penalty=length_penalty,
            prefix_allowed_tokens_fn=lambda *_: allowed,
            renormalize_logits=True,
            pad_token_id=1,
            return_dict_in_generate=True,
            output_scores=True,
        )
        assert beams_of(output) == [[token for token in row if token != 1] for row in expected.sequences.tolist()]
        if width > 1:
            scores = [each.cum_logprob / len(each.logprobs) ** length_penalty for each in output.sequences]
            np.testing.assert_allclose(scores, expected.sequences_scores, atol=1e-3)


def test_a_search_computes_only_its_beams_last_pages_and_counts_as_one_request(tiny_llm):
    before, finished = stats_of(tiny_llm).computed_tokens.total(), stats_of(tiny_llm).finished.total()
    [output] = tiny_llm.beam_search([random_prompts(200, seed=6)[0]], BeamSearchParams(2, 20, ignore_eos=True))
    assert [(len(each.tokens), each.finish_reason) for each in output.sequences] == [(220, "length")] * 2
    assert stats_of(tiny_llm).computed_tokens.total() - before <= 200 + 2 * 20 * 16
    assert stats_of(tiny_llm).finished.total() == finished + 2


def test_a_constraint_may_leave_fewer_beams_than_the_width(tiny_llm):
    params = BeamSearchParams(5, 9, structured_outputs=Constraint(choice=["q", "z"]))
    [output] = tiny_llm.beam_search([{"prompt": "the fox "}], params)
    assert {each.text for each in output.sequences} == {"the fox q", "the fox z"}


def test_a_bad_prompt_costs_only_its_own_search(tiny_llm):
    good, bad = tiny_llm.beam_search([PROMPT, [999]], BeamSearchParams(2, 3), concurrency_limit=1)
    assert len(good.sequences) == 2
    with pytest.raises(InvalidRequestError, match="from 0 to 300"):
        bad.sequences  # noqa: B018
    with pytest.raises(InvalidRequestError, match="needs 22 logprobs"):
        tiny_llm.beam_search([PROMPT], BeamSearchParams(11, 3))


def test_an_aborted_search_ends_its_round(tiny_llm):
    front, mailbox = tiny_llm._front, Mailbox()
    request = front.admission.admit(PROMPT, greedy(400, n=2), "beams", length_penalty=1.0)
    before = stats_of(tiny_llm).generation_tokens
    front.submit([request], mailbox)
    wait_until(lambda: stats_of(tiny_llm).generation_tokens > before + 4)
    front.abort(request)
    assert [choice.finish_reason for choice in mailbox.wait_blocking()[0].take().outputs] == ["abort"] * 2
    wait_until(lambda: front.load == (0, 0) and not front.replicas._searches)


def test_drafts_and_faults_change_none_of_it(tiny_llm, tiny_model, tmp_path, monkeypatch):
    faults = FaultFolder(tmp_path)
    for name, value in faults.environment.items():
        monkeypatch.setenv(name, value)
    letters = tiny_llm.get_tokenizer().convert_tokens_to_ids(list("abc"))
    bound = {"allowed_token_ids": letters, "bad_words": ["aaaa", "bb", "ccc", "abab"], "logprobs": 1}
    params = [greedy(70, **bound), SamplingParams(max_tokens=70, seed=1, temperature=0.5, **bound)]
    beams = BeamSearchParams(3, 12, ignore_eos=True)
    drafts = {"method": "ngram", "prompt_lookup_min": 1}
    with LLM(
        tiny_model,
        **TINY | {"standby_core": True},
        speculative_config=drafts,
        logprobs_mode="processed_logprobs",
        incident_dir=tmp_path / "incidents",
        step_timeout=600,
    ) as llm:
        faults.add(Fault("kill", prompt=PROMPT, after_tokens=30))
        outputs = llm.generate([PROMPT] * 2, params)
        faults.add(Fault("kill", prompt=LONG_PROMPT, after_tokens=5))
        [search] = llm.beam_search([LONG_PROMPT], beams)
        stats = stats_of(llm)
        assert stats.restarts.total() == 2 and 0 < stats.accepted_tokens < stats.draft_tokens
        faults.add(Fault("add_error", prompt=PROMPT, once=False))
        failed, again = llm.beam_search([PROMPT, LONG_PROMPT], beams)
    assert tokens_of(outputs) == tokens_of(tiny_llm.generate([PROMPT] * 2, params))
    assert not any(pair == (letters[1],) * 2 for pair in pairwise(outputs[1].outputs[0].token_ids))
    assert all(set(entries) <= set(letters) for entries in outputs[1].outputs[0].logprobs)
    assert beams_of(search) == beams_of(again) == beams_of(tiny_llm.beam_search([LONG_PROMPT], beams)[0])
    assert isinstance(failed.error, RequestFailedError)
