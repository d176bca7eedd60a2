"""LLM.embed, LLM.score, LLM.classify and run-batch, on tiny models."""

import json
import pickle

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from jaxserve import LLM, InvalidRequestError, PoolingParams, ScoringRequestOutput
from jaxserve.cli import main
from tests.adapters import save_adapter
from tests.engines import flags
from tests.tiny_encoders import CONTEXT, save_encoder

OPTIONS = {"max_num_batched_tokens": CONTEXT, "max_num_seqs": 4, "standby_core": False}
TEXTS = ["an otter", "", "the quick brown fox " * 30, *(f"text {number}" for number in range(20))]
TEMPLATE = "{% for message in messages %}[CLS]{{ message.role }} {{ message.content }}[SEP]{% endfor %}so"
POOLING = {
    "bert": "cls",
    "roberta": "max",
    "xlm-roberta": "weightedmean",
    "mpnet": "mean",
    "modernbert": "mean_sqrt_len_tokens",
    "qwen3": "lasttoken",
}


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=1e-4)


def test_an_embedder_embeds_and_scores_and_a_bad_input_costs_only_itself(tmp_path, quick_cores):
    save_encoder(tmp_path)
    reference = SentenceTransformer(str(tmp_path), prompts={"query": "q: ", "document": "d: "})
    reference[1].include_prompt = False
    reference.save(str(tmp_path))
    with LLM(tmp_path, **OPTIONS) as llm:
        *outputs, bad, ids = llm.embed([*TEXTS, [9999], {"prompt_token_ids": [2, 50, 3]}], prompt_name="query")
        assert_close([output.outputs.embedding for output in outputs], reference.encode_query(TEXTS))
        assert (ids.prompt_token_ids, ids.outputs.hidden_size) == ([2, 50, 3], 48)
        with pytest.raises(InvalidRequestError, match="9999"):
            _ = pickle.loads(pickle.dumps(bad)).outputs.embedding

        vllms = {
            "pooling_params": PoolingParams(use_activation=True),
            "tokenization_kwargs": {"truncate_prompt_tokens": 5},
        }
        [unit] = llm.embed(TEXTS[2], **vllms)
        assert (len(unit.prompt_token_ids), np.linalg.norm(unit.outputs.embedding)) == (5, pytest.approx(1))

        expected = reference.similarity(reference.encode_query(["who"]), reference.encode_document(TEXTS))[0]
        assert_close([output.outputs.score for output in llm.score("who", TEXTS)], expected)
        good, empty = llm.score(["a", ""], ["b", "c"], instruction="", add_special_tokens=False)
        assert good.error is None and "no tokens" in str(empty.error)

        with pytest.raises(InvalidRequestError, match=r"cannot classify\. It serves LLM\.embed, LLM\.score\."):
            llm.classify("a")
        with pytest.raises(InvalidRequestError, match="cannot generate"):
            llm.chat([[{"role": "user", "content": "a"}]] * 2)
        with pytest.raises(InvalidRequestError, match="Did you mean dimensions"):
            llm.embed("a", dimension=5)


def test_a_reranker_scores_and_classifies_in_python_and_in_a_batch_job(tmp_path, quick_cores):
    save_encoder(folder := tmp_path / "model", auto=AutoModelForSequenceClassification, num_labels=1)
    reference = CrossEncoder(str(folder))
    scores = reference.predict([("who", text) for text in TEXTS])
    probs = reference.model(**reference.tokenizer(TEXTS[0], return_tensors="pt")).logits[0].sigmoid().tolist()
    with LLM(folder, **OPTIONS) as llm:
        outputs = llm.score("who", TEXTS)
        assert isinstance(outputs[0], ScoringRequestOutput)
        assert_close([output.outputs.score for output in outputs], scores)
        assert_close(llm.classify(TEXTS[0])[0].outputs.probs, probs)

    bodies = {
        "/v1/rerank": {"query": "who", "documents": TEXTS},
        "/score": {"text_1": "who", "text_2": TEXTS},
        "/classify": {"input": TEXTS[0]},
        "/v1/embeddings": {"input": "a"},
    }
    lines = (json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items())
    (tmp_path / "in").write_text("\n".join(lines))
    command = ["run-batch", "-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out", f"--model={folder}", *flags(OPTIONS)]
    assert main(command) == 0
    results = (tmp_path / "out").read_text()
    ranked, scored, classified, refused = (json.loads(line)["response"]["body"] for line in results.splitlines())
    assert_close([result["relevance_score"] for result in ranked["results"]], sorted(scores, reverse=True))
    assert_close([item["score"] for item in scored["data"]], scores)
    assert_close(classified["data"][0]["probs"], probs)
    assert refused["error"]["code"] == "unsupported_task"
    assert main([*command, "--pooler-config.use_activation=false"]) == 1  # One file never mixes two kinds of score.


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("kind", "mode"), POOLING.items())
def test_each_family_embeds_and_reranks_text_as_sentence_transformers_does(kind, mode, devices, tmp_path, quick_cores):
    save_encoder(plain := tmp_path / "plain", kind, AutoModelForSequenceClassification, num_labels=1)
    texts = [*TEXTS[:5], "[PAD] [UNK]"]
    with LLM(plain, **OPTIONS, tensor_parallel_size=devices) as llm:
        scores = [output.outputs.score for output in llm.score("who", texts)]
    assert_close(scores, CrossEncoder(str(plain)).predict([("who", text) for text in texts], batch_size=1))

    transformer = modules.Transformer(str(plain), max_seq_length=50)
    layers = [transformer, modules.Pooling(48, mode), modules.Dense(48, 21), modules.Normalize()]
    reference = SentenceTransformer(modules=layers, prompts={"query": "q: "}, default_prompt_name="query")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved", **OPTIONS, tensor_parallel_size=devices) as llm:
        embeddings = [output.outputs.embedding for output in llm.embed(texts)]
    assert_close(embeddings, reference.encode(texts, batch_size=1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
def test_a_language_model_reranks_through_its_template(devices, tmp_path, quick_cores):
    save_encoder(tmp_path / "plain", "qwen3", AutoModelForCausalLM)
    (tmp_path / "plain/chat_template.jinja").write_text(TEMPLATE)
    reference = CrossEncoder(str(tmp_path / "plain"), prompts={"query": "judge"}, default_prompt_name="query")
    reference.save(str(tmp_path / "saved"))
    with LLM(tmp_path / "saved", **OPTIONS, tensor_parallel_size=devices) as llm:
        scores = [output.outputs.score for output in llm.score("who", TEXTS)]
    assert_close(scores, reference.predict([("who", text) for text in TEXTS], batch_size=1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["bert", "distilbert", "modernbert"])
def test_inputs_with_and_without_an_adapter_share_a_step(kind, tmp_path, quick_cores):
    base = save_encoder(tmp_path / "base", kind)
    targets = {"bert": ["query", "intermediate.dense"], "distilbert": ["v_lin", "lin1"], "modernbert": ["Wqkv", "Wi"]}
    adapter, _ = save_adapter(base, tmp_path / "adapter", target_modules=targets[kind])
    reference = SentenceTransformer(str(tmp_path / "base"))
    expected = [reference.encode(TEXTS[0])]
    reference.load_adapter(adapter.lora_path)
    expected.append(reference.encode(TEXTS[0]))
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    with LLM(tmp_path / "base", **OPTIONS, enable_lora=True) as llm:
        outputs = llm.embed([TEXTS[0]] * 2, lora_request=[None, adapter])
    assert_close([output.outputs.embedding for output in outputs], expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_narrower_weights_give_nearly_the_same_embeddings(options, tmp_path, quick_cores):
    save_encoder(tmp_path)
    reference = SentenceTransformer(str(tmp_path))
    with LLM(tmp_path, **OPTIONS | options) as llm:
        embeddings = np.float32([output.outputs.embedding for output in llm.embed(TEXTS)])
    assert 1e-4 < np.abs(embeddings - reference.encode(TEXTS)).max() < 0.1
