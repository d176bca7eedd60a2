"""Mistral's own tokenizers, from the mistral-common package, in folders that have no tokenizer.json."""

import json
import shutil
from pathlib import Path

import mistral_common
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from jaxserve.api.openai.offsets import TextOffsets
from jaxserve.files.model_files import ModelFiles
from jaxserve.text.dialect import Dialect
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
