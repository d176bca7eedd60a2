"""Models that embed or classify, through the core, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.numpy import load_file, save_file

from jaxserve.errors import StartupError
from jaxserve.runtime.startup import whole_input_sizing
from jaxserve.runtime.startup.kernel_choice import KernelChooser
from tests.engines import random_prompts
from tests.models.encoders.bare_core import start, vectors_of
from tests.tiny_encoders import CONTEXT, save_encoder

# Several steps of one bucket, with slots to spare in some and too few in others.
OPTIONS = {"max_num_batched_tokens": CONTEXT, "max_num_seqs": 4}
PROMPTS = [*random_prompts(CONTEXT, 1, 2, 17, 5, 100, 33), [50, 1, 51, 1, 1, 52]]  # 1 pads in RoBERTa.
CLASSIFIER = hf.AutoModelForSequenceClassification
exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def one_bucket(monkeypatch):
    monkeypatch.setattr(whole_input_sizing, "_SMALLEST_BUCKET", CONTEXT)


def assert_close(got, expected):
    np.testing.assert_allclose(np.stack(got), np.stack(expected), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def outputs_of(model, prompts=PROMPTS):
    return [model(torch.tensor([prompt])) for prompt in prompts]


def means_of(model):
    return [output.last_hidden_state[0].mean(0).numpy() for output in outputs_of(model.base_model)]


@pytest.mark.parametrize(
    ("kind", "overrides", "options"),
    [
        ("mpnet", {}, {"tensor_parallel_size": 2}),
        ("modernbert", {"classifier_pooling": "mean"}, {}),
        ("distilbert", {}, {"cpu_kernels": "xla"}),
        ("qwen3", {}, {}),
        *(
            pytest.param(kind, overrides, options, marks=exhaustive)
            for kind, overrides in [
                *((kind, {}) for kind in ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert")),
                ("modernbert", dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)),
                ("qwen3", {}),
                ("gemma3", {}),
            ]
            for options in ({"tensor_parallel_size": 4}, {"cpu_kernels": "xla", "tensor_parallel_size": 2})
        ),
    ],
)
def test_a_classifier_gives_transformers_logits(kind, overrides, options, tmp_path):
    model = save_encoder(tmp_path, kind, CLASSIFIER, num_labels=3, **overrides)
    device = start(tmp_path, **OPTIONS | options)
    assert (device.ready.info.max_model_len, device.ready.info.hidden_size) == (CONTEXT, 3)
    assert device.ready.info.pool_bytes == 0
    assert_close(vectors_of(device, PROMPTS), [output.logits[0] for output in outputs_of(model)])


@pytest.mark.parametrize(
    ("kind", "auto", "overrides"),
    [
        ("gemma3", hf.AutoModel, {"use_bidirectional_attention": True}),
        pytest.param("qwen3", hf.AutoModel, {"is_causal": False}, marks=exhaustive),
        *(
            pytest.param(kind, hf.AutoModelForMaskedLM, {}, marks=exhaustive)
            for kind in ("bert", "distilbert", "roberta", "mpnet", "modernbert")
        ),
    ],
)
def test_a_model_that_attends_both_ways_embeds_by_the_mean(kind, auto, overrides, tmp_path):
    model = save_encoder(tmp_path, kind, auto, **overrides)
    assert_close(vectors_of(start(tmp_path, **OPTIONS), PROMPTS), means_of(model))


def test_the_second_text_of_a_pair_has_its_own_token_type_and_no_batch_changes_a_bit(tmp_path):
    model = save_encoder(tmp_path, "bert", CLASSIFIER, num_labels=1)
    device = start(tmp_path, **OPTIONS)
    seconds = [len(prompt) // 3 for prompt in PROMPTS]
    together = vectors_of(device, PROMPTS, second_segment=seconds)
    for prompt, second, got in zip(PROMPTS, seconds, together, strict=True):
        types = (torch.arange(len(prompt)) >= second).long()
        assert_close([got], [model(torch.tensor([prompt]), token_type_ids=types[None]).logits[0].detach()])
        assert got == vectors_of(device, [prompt], second_segment=[second])[0]


@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=exhaustive)])
def test_a_language_model_reranks_by_yes_less_no_through_pages_that_last_one_layer(is_tied, tmp_path, monkeypatch):
    """A GPU takes this road, with its own paged kernel."""
    choose = KernelChooser._for_a_cpu
    monkeypatch.setattr(KernelChooser, "_for_a_cpu", lambda *given: choose(*given) | {"whole_attention": None})
    model = save_encoder(tmp_path, "qwen3", hf.AutoModelForCausalLM, tie_word_embeddings=is_tied)
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
    yes, no = hf.AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids(["yes", "no"])
    expected = [[output.logits[0, -1, yes] - output.logits[0, -1, no]] for output in outputs_of(model)]
    assert_close(vectors_of(start(tmp_path, **OPTIONS, hf_overrides=overrides), PROMPTS), expected)


def test_a_folder_of_modules_means_what_it_means_to_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save_encoder(tmp_path / "plain", "xlm-roberta")
    modes = "lasttoken", "max", "mean", "weightedmean", "cls", "mean_sqrt_len_tokens"
    layers = [
        modules.Transformer(str(tmp_path / "plain")),
        modules.Pooling(48, modes, include_prompt=False),
        modules.Dense(6 * 48, 40, use_residual=True),
        modules.Dropout(),
        modules.Normalize(),
        modules.Dense(40, 40, bias=False, activation_function=torch.nn.ReLU(), use_residual=True),
        modules.LayerNorm(40),
        modules.Dense(40, 21, activation_function=None),
    ]
    model = SentenceTransformer(modules=layers, device="cpu").eval()
    model.save(str(tmp_path / "folder"), create_model_card=False)
    skipped = [len(prompt) // 2 for prompt in PROMPTS]

    def embedding(prompt, prompt_length):
        ids = torch.tensor([prompt])
        features = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "prompt_length": prompt_length}
        return model(features)["sentence_embedding"][0].detach()

    got = vectors_of(start(tmp_path / "folder", **OPTIONS), PROMPTS, pooled_from=skipped)
    assert_close(got, list(map(embedding, PROMPTS, skipped)))


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_nan_fails_the_input_that_met_it_and_no_other_in_its_step(kernels, tmp_path):
    model = save_encoder(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][[0, 7]] = np.nan  # Padding is token 0.
    save_file(tensors, tmp_path / "model.safetensors")
    device = start(tmp_path, **OPTIONS, cpu_kernels=kernels)
    results = vectors_of(device, [*PROMPTS[:3], [50, 7, 51], *PROMPTS[3:]])
    assert "NaN" in results.pop(3)
    assert_close(results, means_of(model))


@pytest.mark.parametrize(
    ("kind", "changes", "options", "words"),
    [
        ("bert", {"position_embedding_type": "alibi"}, {}, "position_embedding_type is 'alibi'"),
        ("bert", {"is_decoder": True}, {}, "is_decoder"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, {}, "BertForTokenClassification"),
        ("bert", {"architectures": ["BertForSequenceClassification"]}, {}, "lacks tensors classifier"),
        ("bert", {"architectures": ["DebertaV2ForSequenceClassification"], "model_type": "x"}, {}, "modernbert"),
        ("bert", {}, {"speculative_config": {"method": "ngram"}}, "does not generate"),
        ("roberta", {}, {"max_model_len": CONTEXT + 1}, f"context is {CONTEXT}"),
        ("qwen3", {"classifier_from_token": ["no", "maybe"]}, {}, "'maybe', which is not one token"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(kind, changes, options, words, tmp_path):
    save_encoder(tmp_path, kind)
    with pytest.raises(StartupError, match=words):
        start(tmp_path, hf_overrides=changes, **options)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("sentence_transformers.models.CNN", {}, "'CNN' after its Pooling"),
        ("mine.Dense", {}, "'mine.Dense'"),
        ("sentence_transformers.models.Dense", {"in_features": 47}, "vectors of 47 numbers, and is given 48"),
        ("sentence_transformers.models.Dense", {"activation_function": "os.Tanh"}, "ends in 'os.Tanh'"),
        ("sentence_transformers.models.Dense", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_a_module_that_cannot_be_followed_is_refused_by_name(kind, settings, words, tmp_path):
    save_encoder(tmp_path)
    kinds = {"": "sentence_transformers.models.Transformer", "1": "sentence_transformers.models.Pooling", "2": kind}
    (tmp_path / "modules.json").write_text(json.dumps([{"path": path, "type": name} for path, name in kinds.items()]))
    for folder, content in {"1": {}, "2": {"in_features": 48, "out_features": 8} | settings}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(json.dumps(content))
    with pytest.raises(StartupError, match=words):
        start(tmp_path)
