"""Real models behind real servers, through OpenAI's and Cohere's clients, against sentence-transformers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import cohere
import httpx
import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from jaxserve.bench.embedding import mixed_passages
from jaxserve.bench.server_process import ServerProcess
from jaxserve.cli import main
from tests.engines import wait_until

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How do otters keep warm?"
TEXTS = ["Otters have dense fur.", "", "Café 🦜 [SEP] 東京", "An otter swims. " * 200, *mixed_passages(4)]


def serving(model):
    with ServerProcess(model, ["--served-model-name=m", "--no-standby-core"]) as server:
        with httpx.Client(base_url=server.url, timeout=300) as server.http:
            yield server
        assert server.metrics()["jaxserve:compiles_while_serving_total"] == 0
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def embedder():
    yield from serving(EMBEDDER)


@pytest.fixture(scope="module")
def reranker():
    yield from serving(RERANKER)


@pytest.fixture(scope="module")
def embeddings():
    """The query's, and then each text's."""
    return SentenceTransformer(EMBEDDER).encode([QUERY, *TEXTS], batch_size=1)


@pytest.fixture(scope="module")
def cross_encoder():
    return CrossEncoder(RERANKER)


@pytest.fixture(scope="module")
def scores(cross_encoder):
    return cross_encoder.predict([(QUERY, text) for text in TEXTS], batch_size=1)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)


def embed(server, **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        return [item.embedding for item in client.embeddings.create(model="m", input=TEXTS, **options).data]


def score(server, path="/score", **body):
    body = body or {"queries": QUERY, "documents": TEXTS}
    return [item["score"] for item in server.http.post(path, json=body).raise_for_status().json()["data"]]


def through_a_killed_core(server, call):
    """The core is stopped first, so the call is sure to be with it when it dies."""
    core = server.core_pid
    os.kill(core, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(call, server)
        wait_until(lambda: server.metrics()["vllm:num_requests_waiting"] or result.done())
        if server.core_pid == core:  # Or the watchdog has seen to it.
            os.kill(core, signal.SIGKILL)
    assert server.metrics()["jaxserve:core_restarts_total"] == 1
    return result.result()


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=str)
def test_openais_client_gets_sentence_transformers_embeddings(embedder, embeddings, options):
    assert_close(embed(embedder, **options), embeddings[1:])


def test_an_embedder_scores_by_cosine(embedder, embeddings):
    assert_close(score(embedder), embeddings[1:] @ embeddings[0])
    assert_close(score(embedder, data_1=TEXTS[:2], data_2=TEXTS[2:4]), np.vecdot(embeddings[1:3], embeddings[3:5]))


def test_coheres_clients_get_the_cross_encoders_ranking(reranker, scores):
    best = np.argsort(-scores)
    reply = cohere.ClientV2("none", base_url=reranker.url).rerank(model="m", query=QUERY, documents=TEXTS, top_n=3)
    assert [result.index for result in reply.results] == best[:3].tolist()
    assert_close([result.relevance_score for result in reply.results], scores[best[:3]])
    assert reply.meta.tokens.input_tokens > 512

    documents = [{"body": text, "id": str(place)} for place, text in enumerate(TEXTS)]
    reply = cohere.Client("none", base_url=reranker.url).rerank(query=QUERY, documents=documents, rank_fields=["body"])
    assert [(result.document.text, result.document.id) for result in reply.results] == [
        (TEXTS[n], str(n)) for n in best
    ]


def test_vllms_forms_give_the_same_scores(reranker, scores):
    assert_close(score(reranker), scores)
    assert_close(score(reranker, "/v1/score", text_1=[QUERY] * 2, text_2=TEXTS[:2]), scores[:2])
    parts = {"content": [{"type": "text", "text": TEXTS[0]}]}
    reply = reranker.http.post("/rerank", json={"query": QUERY, "documents": parts, "return_documents": False}).json()
    assert reply["results"] == [{"index": 0, "relevance_score": pytest.approx(scores[0], abs=1e-4)}]


def test_classify_gives_each_input_its_label_and_probabilities(reranker, cross_encoder):
    expected = cross_encoder.model(**cross_encoder.tokenizer(TEXTS[0], return_tensors="pt")).logits[0].tolist()
    [item] = reranker.http.post("/classify", json={"input": TEXTS[0]}).json()["data"]
    assert item == {"index": 0, "label": "LABEL_0", "probs": pytest.approx(expected, abs=1e-4), "num_classes": 1}


@pytest.mark.parametrize(
    ("path", "changes", "param"),
    [
        *(("/rerank", {"documents": value}, "documents") for value in ([], [5], [{"a": "b"}], ["a"] * 4097)),
        ("/rerank", {"documents": {"content": [{"type": "image_url"}]}}, "documents"),
        ("/rerank", {"query": ["a", "b"]}, "query"),
        *(("/rerank", {name: -2}, name) for name in ("top_n", "max_tokens_per_doc", "truncate_prompt_tokens")),
        *(("/rerank", {name: 3}, name) for name in ("max_chunks_per_doc", "dimensions", "truncate_prompt_tokens")),
        ("/score", {}, "queries"),
        ("/score", {"queries": ["a", "b"]}, "documents"),
        ("/score", {"queries": "a", "text_2": "b"}, "text_2"),
        ("/classify", {"input": [[99999]]}, "input"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_field(reranker, path, changes, param):
    reply = reranker.http.post(path, json={"query": "a", "documents": ["b"]} | changes)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_route_that_the_model_cannot_serve_names_those_that_it_can(embedder, reranker, capsys):
    routes = "/v1/rerank, /v2/rerank, /rerank, /score, /v1/score"
    for path in "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/classify":
        reply = embedder.http.post(path, json={})
        assert reply.status_code == 400 and f"It serves /v1/embeddings, {routes}." in reply.text
    with pytest.raises(openai.BadRequestError, match=f"cannot embed. It serves {routes}, /classify"):
        embed(reranker)
    assert embedder.http.get("/v1/models/m").json()["max_model_len"] == 256
    assert main(["chat", "--url", embedder.url]) == 1
    assert "m cannot chat. It serves /v1/embeddings" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_killed_core_changes_no_embedding(embedder, embeddings):
    assert_close(through_a_killed_core(embedder, embed), embeddings[1:])


@pytest.mark.exhaustive
def test_a_killed_core_changes_no_score(reranker, scores):
    assert_close(through_a_killed_core(reranker, score), scores)
