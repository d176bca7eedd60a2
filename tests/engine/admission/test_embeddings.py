import numpy as np
import pytest
from transformers import AutoModel

from jaxserve import LLM, InvalidRequestError
from jaxserve.engine.admission.pooling_model import trained_dimensions
from tests.engines import TINY, greedy, random_prompts
from tests.models.tiny_families import CONFIGS, save_family
from tests.reference import Reference


def test_embeddings_are_transformers_through_chunks_and_prefix_hits(tiny_llm, tiny_reference, monkeypatch):
    with pytest.raises(InvalidRequestError, match=r"not trained for embeddings of 20.*is_matryoshka"):
        tiny_llm.embed("otter", dimensions=20)
    monkeypatch.setattr(
        tiny_llm._front.admission.pooling, "_dimensions", trained_dimensions({"is_matryoshka": True}, 48)
    )
    prompts = random_prompts(1, 16, 17, 100, seed=5) * 3
    outputs = tiny_llm.embed([*prompts, [9999]], dimensions=20)
    assert any(output.num_cached_tokens for output in outputs)
    for prompt, output in zip(prompts, outputs, strict=False):
        np.testing.assert_allclose(output.outputs.embedding, tiny_reference.embedding(prompt, 20), atol=1e-4)
    assert isinstance(outputs[-1].error, InvalidRequestError)
    with pytest.raises(InvalidRequestError, match="9999"):
        _ = outputs[-1].outputs.embedding
    with pytest.raises(InvalidRequestError, match="49 dimensions"):
        tiny_llm.embed("otter", dimensions=49)
    assert list(trained_dimensions({"matryoshka_dimensions": [8, 64]}, 48)) == [8, 48]


def test_a_checkpoint_without_a_head_embeds_and_refuses_to_generate(tmp_path, quick_cores):
    model = save_family(CONFIGS["qwen3"](tie_word_embeddings=False), tmp_path, auto=AutoModel)
    [prompt] = random_prompts(30)
    with LLM(tmp_path, **TINY, skip_tokenizer_init=True) as llm:
        np.testing.assert_allclose(
            llm.embed(prompt)[0].outputs.embedding, Reference(model).embedding(prompt), atol=1e-4
        )
        with pytest.raises(InvalidRequestError, match=r"cannot generate\. It serves LLM\.embed, LLM\.score\."):
            llm.generate(prompt, greedy())
