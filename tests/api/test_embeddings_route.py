import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings

TEXTS = ["an otter", "the quick brown fox " * 9]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 48}], ids=str)
def test_the_sdk_gets_transformers_embeddings(client, tiny_reference, options):
    reply, tokens = (
        client.embeddings.create(model="tiny", input=TEXTS, **options),
        tiny_reference.tokenizer(TEXTS).input_ids,
    )
    assert reply.usage.prompt_tokens == sum(map(len, tokens))
    for index, (item, ids) in enumerate(zip(reply.data, tokens, strict=True)):
        assert item.index == index
        np.testing.assert_allclose(item.embedding, tiny_reference.embedding(ids, options.get("dimensions")), atol=1e-4)


def test_langchain_embeds(client, tiny_reference):
    embedder = OpenAIEmbeddings(
        model="tiny", base_url=str(client.base_url), api_key="none", check_embedding_ctx_length=False
    )
    expected = tiny_reference.embedding(tiny_reference.tokenizer.encode(TEXTS[0]))
    np.testing.assert_allclose(embedder.embed_query(TEXTS[0]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("input", value) for value in ("", [], [[]], ["a", ""], [9999], [1] * 600, [{"type": "image_url"}], 5)],
        *[("dimensions", 0), ("dimensions", 49), ("encoding_format", "hex"), ("normalize", False)],
        *[("prompt_name", "query"), ("truncate_prompt_tokens", 0), ("chat_template_kwargs", {"a": 1})],
        *[("max_tokens_per_doc", 5), ("input", ["a"] * 4097)],
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_its_field(client, field, value):
    with pytest.raises(openai.BadRequestError) as caught:
        client.embeddings.create(model="tiny", input="a", extra_body={field: value})
    assert caught.value.param == field


@pytest.mark.parametrize("path", ["/v2/rerank", "/score", "/classify"])
def test_a_model_that_generates_names_the_routes_that_it_serves(http, path):
    reply = http.post(path, json={"query": "a", "documents": ["b"]})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "unsupported_task")
    assert "It serves /v1/chat/completions, /v1/completions, /v1/embeddings," in reply.json()["error"]["message"]
