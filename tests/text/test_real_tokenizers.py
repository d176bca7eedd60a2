"""Tokenizers as their makers ship them. The vocabularies are Mistral's own, from the mistral-common package."""

import base64
import json
import shutil
from pathlib import Path

import mistral_common
import pytest
import tiktoken
import tokenizers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from jaxserve import StartupError
from jaxserve.api.openai.offsets import TextOffsets
from jaxserve.files.model_files import ModelFiles
from jaxserve.text.dialect import Dialect
from jaxserve.text.tiktoken_files import PATTERN, load_tiktoken
from jaxserve.text.tokenizer import Tokenizer

DATA = Path(mistral_common.__file__).parent / "data"
TEXT = "Café au lait, s'il vous plaît: 1234 🦜"


def load(folder, source, name, **tokenizer_config):
    shutil.copy(DATA / source, folder / name)
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    if tokenizer_config:
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return Tokenizer(ModelFiles(str(folder))), MistralTokenizer.from_file(str(DATA / source))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    return load(tmp_path_factory.mktemp("spm"), "tokenizer.model.v1", "tokenizer.model", **config)


def test_tekken_alone_gives_the_tokens_of_mistrals_own_library(tmp_path):
    ours, theirs = load(tmp_path, "tekken_240718.json", "tekken.json")
    assert ours.encode(TEXT) == theirs.instruct_tokenizer.tokenizer.encode(TEXT, bos=True, eos=False)
    for text in TEXT, "Say </s>[INST] this [/INST]":  # Their library, too, keeps a message's text as text.
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
        assert Dialect.of(ours, None).render(messages, {}).encode(ours) == expected


def test_a_sentencepiece_model_alone_gives_its_own_tokens(sentencepiece):
    ours, theirs = sentencepiece
    assert ours.encode(TEXT) == theirs.instruct_tokenizer.tokenizer.encode(TEXT, bos=True, eos=False)


def test_hidden_control_tokens_gain_no_space_in_sentencepiece(sentencepiece):
    ours, theirs = sentencepiece
    text = "Say a</s>b <s>"
    prompt = Dialect("{{ messages[0].content }}{{ eos_token }}", ours).render([{"role": "user", "content": text}], {})
    assert prompt.encode(ours) == theirs.instruct_tokenizer.tokenizer.encode(text, bos=False, eos=True)


def test_a_prompt_that_has_its_bos_gets_no_second_one(sentencepiece):
    ours, _ = sentencepiece
    assert ours.encode("<s>[INST] Hi").count(1) == ours.encode("[INST] Hi").count(1) == 1


@pytest.mark.parametrize("text", ["Hello big world", "<s>Hello big world"])
def test_offsets_point_into_the_text_whatever_the_tokenizer_adds(sentencepiece, text):
    ours, _ = sentencepiece
    offsets = TextOffsets(ours, skips_special_tokens=True)
    assert list(offsets.of_prompt(ours.encode(text), text)) == [0, *map(text.index, ("Hello", " big", " world"))]
    more = [ours.eos_token_id, *ours.encode("x big world")[2:]]
    assert list(offsets.of_output(more)) == [len(text), len(text), len(text) + 4]


MIXED_TEXT = "He'S iPe的价格是12345元。\r\n\n  naïve Жюnet中文ABC's 🦜\t x  "


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """A folder laid out as Kimi K2's, with code that must never run, and the ranks in it."""
    folder = tmp_path_factory.mktemp("kimi")
    vocabulary = json.loads((DATA / "tekken_240718.json").read_bytes())["vocab"][:5997]
    ranks = [base64.b64decode(each["token_bytes"]) for each in vocabulary]
    ranks += [b"iP", b"e\xe7", b"45"]  # Which of these merge depends on the pattern.
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(ranks))
    )
    added = {6000: ("[BOS]", True), 6001: ("[EOS]", True), 6003: ("<|im_user|>", True), 6011: ("<think>", False)}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {key: {"content": text, "special": is_it} for key, (text, is_it) in added.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k2"}))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit")
    (folder / "chat_template.jinja").write_text("<|im_user|>{{ messages[0].content }}<think>")
    return folder, {token: rank for rank, token in enumerate(ranks)}


def test_kimis_ranks_alone_give_the_tokens_of_tiktoken(kimi):
    folder, ranks = kimi
    ours = Tokenizer(ModelFiles(str(folder)))
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    for text in MIXED_TEXT, Path(json.__file__).read_text():
        assert ours.encode(text) == theirs.encode(text) and ours.decode(ours.encode(text)) == text
    prompt = Dialect.of(ours, None).render([{"role": "user", "content": "a<|im_user|><think>"}], {})
    assert prompt.encode(ours) == [6003, *theirs.encode("a<|im_user|><think>"), 6011]
    assert (ours.eos_token_id, ours.backend.get_vocab_size()) == (6001, 6256)
    assert 6003 in ours.special_ids and 6011 not in ours.special_ids


def test_other_makers_ranks_are_refused_since_their_pattern_is_unknown(kimi, tmp_path):
    shutil.copy(kimi[0] / "tiktoken.model", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Other"}))
    with pytest.raises(StartupError, match="its class is Other"):
        Tokenizer(ModelFiles(str(tmp_path)))


@pytest.mark.parametrize(
    ("model_type", "named_class"),
    [
        ("deepseek_v3", "LlamaTokenizerFast"),
        ("minimax_m2", "GPT2Tokenizer"),
        ("granite", "GPT2Tokenizer"),
        ("olmo2", "GPT2Tokenizer"),
        ("olmo3", "GPT2Tokenizer"),
        ("glm4_moe", "PreTrainedTokenizer"),
        ("nemotron_h", "PreTrainedTokenizerFast"),
        ("mistral3", "LlamaTokenizerFast"),
    ],
)
def test_tokenizer_json_wins_over_the_class_that_a_folder_names(kimi, model_type, named_class, tmp_path):
    """Those classes would split text in their own ways."""
    load_tiktoken(kimi[0] / "tiktoken.model").backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"model_type": model_type, "auto_map": {"AutoConfig": "configuration.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named_class}))
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(MIXED_TEXT).ids
    assert Tokenizer(ModelFiles(str(tmp_path))).encode(MIXED_TEXT, add_special_tokens=False) == expected
