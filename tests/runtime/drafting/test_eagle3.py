"""Wrong drafts change no output, so these tests look at the drafts themselves."""

import json

import pytest
import torch

from jaxserve import LLM, EngineArgs, SamplingParams, StartupError
from jaxserve.checkpoints.tensor_files import open_tensors
from jaxserve.cli import main
from jaxserve.files.model_files import ModelFiles
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.training import load_model
from tests.eagle import LAYER, EagleHead
from tests.engines import TINY, greedy, random_prompts, stats_of
from tests.models.tiny_families import CONFIGS, save_family
from tests.processes import needs_cuda_plugin, report_of
from tests.reference import Reference
from tests.runtime.compiled_steps import MOST_TEMPORARY_BYTES, PUBLISHED, folder_for
from tests.runtime.drafting import test_drafting_models

OPTIONS = TINY | {"skip_tokenizer_init": True, "max_model_len": 256}
SOME_IDS = [token for token in range(7, 300) if token % 3]
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
exhaustive = pytest.mark.exhaustive
judged = test_drafting_models.judged


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A folder, and transformers' model. It is deep enough for the usual taps, which come after 2, 4 and 5 layers."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_family(CONFIGS["llama"](num_hidden_layers=8), folder)


def assert_drafts_are_the_references(folder, head, method, judged, *, window=None, **options):
    """While a long prompt is prefilled in chunks beside a stream, and then after a prefix hit."""
    prompts = random_prompts(1, 70)
    with LLM(folder, **OPTIONS, **options, speculative_config=method | {"num_speculative_tokens": 3}) as llm:
        outputs = llm.generate(prompts, [greedy(12, logprobs=1), greedy(5, logprobs=1)])
        outputs += llm.generate([[*prompts[1][:67], 5]], greedy(5, logprobs=1))
        assert stats_of(llm).prefix_cache_hits and not stats_of(llm).restarts.total()
    for output in outputs:
        Reference(head.targets[0]).assert_greedy(output)
    assert sum(len(drafts) == 3 for _, drafts in judged) > 3
    assert any(text[67:68] == [5] for text, _ in judged)
    for text, drafts in judged:
        assert drafts == head.drafts(text, len(drafts), window)


def test_drafts_are_those_of_the_published_method(llama, judged, tmp_path):
    folder, target = llama
    head = EagleHead(target, [2, 4, 5], known_ids=SOME_IDS)
    assert_drafts_are_the_references(folder, head, head.save_as_specforge(tmp_path), judged)


@pytest.mark.parametrize(
    ("devices", "variant"),
    [
        (2, {"model_type": "qwen3", "norm_before_residual": True, "fc_norm": True, "norm_output": True}),
        pytest.param(1, {"norm_before_fc": True, "layer": LAYER | {"attention_bias": True}}, marks=exhaustive),
        pytest.param(4, {"layer": LAYER | {"hidden_size": 36}}, marks=exhaustive),
    ],
)
def test_so_are_those_of_its_variants(devices, variant, llama, judged, tmp_path):
    folder, target = llama
    head = EagleHead(target, [0, 3, 6, 8], known_ids=SOME_IDS, **variant)
    method = head.save_as_speculators(tmp_path)
    assert_drafts_are_the_references(folder, head, method, judged, tensor_parallel_size=devices)


def test_the_targets_own_states_replace_the_heads_once_drafts_are_accepted(llama, judged, tmp_path):
    folder, target = llama
    few_ids = [50, 60, 70]
    head = EagleHead(target, [2, 4, 5], known_ids=few_ids)
    with LLM(folder, **OPTIONS, speculative_config=head.save_as_specforge(tmp_path)) as llm:
        llm.generate(random_prompts(3, 20), greedy(50, logit_bias=dict.fromkeys(few_ids, 50.0)))
        assert 10 < stats_of(llm).accepted_tokens < stats_of(llm).draft_tokens
    for text, drafts in judged:
        assert drafts == head.drafts(text, len(drafts))


@exhaustive
@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_can_be_tapped(family, judged, tmp_path):
    target = save_family(CONFIGS[family](), tmp_path / "target")
    depth = target.config.num_hidden_layers
    head = EagleHead(target, [0, depth // 2, depth])
    head.lm_head = target.lm_head
    method = head.save_as_specforge(tmp_path / "head", without=["lm_head.weight"], **{LAYER_IDS: head.depths})
    window = target.config.sliding_window - 1 if family in ("mistral", "phi3") else None
    devices = 1 + list(CONFIGS).index(family) % 2
    assert_drafts_are_the_references(
        tmp_path / "target", head, method, judged, window=window, tensor_parallel_size=devices
    )


def perfect_pair(folder):
    """A target whose layers add nothing, and a head that attends only to its own token, and so has the same logits."""
    target = save_family(CONFIGS["llama"](num_hidden_layers=8), folder)
    for layer in target.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    target.save_pretrained(folder)
    sizes = LAYER | {"num_attention_heads": 3, "num_key_value_heads": 3, "attention_bias": True}
    head = EagleHead(target, [2, 4, 5], known_ids=SOME_IDS, layer=sizes, norm_before_residual=True)
    for parameter in head.parameters():
        parameter.data.zero_()
    attention, size = head.midlayer.self_attn, target.config.hidden_size
    attention.q_proj.bias.data.fill_(20)  # Under RoPE, equal queries and keys score highest at a distance of 0.
    attention.k_proj.bias.data.fill_(20)
    attention.v_proj.weight.data = torch.eye(size, 2 * size)
    attention.o_proj.weight.data = torch.eye(size)
    head.midlayer.input_layernorm.weight.data.fill_(1)
    head.norm.weight.data = target.model.norm.weight.data
    head.lm_head.weight.data = target.lm_head.weight.data[SOME_IDS]
    return head


def test_a_perfect_head_guesses_every_token_that_it_knows_at_any_temperature_through_preemption(judged, tmp_path):
    method = perfect_pair(tmp_path).save_as_specforge(tmp_path / "head")
    prompts = random_prompts(5, 6, 7)
    params = [
        SamplingParams(temperature=heat, seed=3, max_tokens=50, logprobs=1, ignore_eos=True) for heat in (0, 1, 2)
    ]
    options = OPTIONS | {"num_gpu_blocks_override": 6, "max_model_len": 64}
    with LLM(tmp_path, **options, speculative_config=method) as llm:
        outputs = llm.generate(prompts, params)
        assert stats_of(llm).preemptions and stats_of(llm).accepted_tokens > 40
    with LLM(tmp_path, **options) as llm:
        assert [each.outputs for each in outputs] == [each.outputs for each in llm.generate(prompts, params)]
    texts = {
        tuple(output.prompt_token_ids[:5]): output.prompt_token_ids + output.outputs[0].token_ids for output in outputs
    }
    for text, drafts in judged:
        for draft, token in zip(drafts, texts[tuple(text[:5])][len(text) :], strict=False):
            assert (draft == token) == (token in SOME_IDS)
            if draft != token:
                break


@exhaustive
def test_a_trainers_weights_replace_the_targets_and_leave_the_heads_alone(llama, judged, tmp_path):
    folder, target = llama
    head = EagleHead(target, [2, 4, 5], known_ids=SOME_IDS)
    perfect_pair(tmp_path)
    with LLM(tmp_path, **OPTIONS, in_process=True, speculative_config=head.save_as_specforge(tmp_path / "head")) as llm:
        llm.update_weights(load_model(str(folder), dtype="float32"))
        llm.generate(random_prompts(9), greedy())
    assert judged
    for text, drafts in judged:
        assert drafts == head.drafts(text, len(drafts))


@exhaustive
def test_a_head_runs_with_random_weights_for_benchmarks(llama, judged, tmp_path):
    folder, target = llama
    method = EagleHead(target, [2, 4, 5], known_ids=SOME_IDS).save_as_specforge(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with LLM(folder, **OPTIONS, load_format="dummy", speculative_config=method | {"quantization": "int8"}) as llm:
        llm.generate(random_prompts(9), greedy())
    assert 0 < max(max(drafts) for _, drafts in judged) < len(SOME_IDS)


def config_of_head(folder, method):
    head = Blueprint.read(EngineArgs(str(folder), speculative_config=method), ModelFiles.find(str(folder))).draft
    return head.knowing(open_tensors(head.files, head.family)).config


@pytest.mark.parametrize(
    ("keys", "depths"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, (2, 4, 5)),
        ({LAYER_IDS: [6, 1, 3]}, (1, 3, 6)),
        ({"eagle_config": {LAYER_IDS: [1, 3, 7], "use_aux_hidden_state": True}}, (2, 4, 8)),
        ({"eagle_config": {LAYER_IDS: []}}, (2, 4, 5)),
    ],
)
def test_each_format_numbers_the_tapped_layers_in_its_own_way(keys, depths, llama, tmp_path):
    folder, target = llama
    assert config_of_head(folder, EagleHead(target, depths).save_as_specforge(tmp_path, **keys)).taps.depths == depths


def test_an_embedding_is_shared_unless_it_differs_from_the_targets(llama, tmp_path):
    folder, target = llama
    head = EagleHead(target, [2, 4, 5])
    assert config_of_head(folder, head.save_as_specforge(tmp_path)).shares_embedding
    assert config_of_head(folder, head.save_as_speculators(tmp_path)).shares_embedding
    head.embed_tokens = torch.nn.Embedding(*target.model.embed_tokens.weight.shape, dtype=torch.bfloat16)
    assert not config_of_head(folder, head.save_as_speculators(tmp_path)).shares_embedding


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"hidden_size": 64}, "a hidden size of 64, and this model's is 48"),
        ({"vocab_size": 32000}, "a vocabulary of 32,000"),
        ({"draft_vocab_size": 32000}, "draft_vocab_size is 32,000"),
        ({"draft_vocab_size": 9}, "lacks a tensor d2t of 9"),
        ({"without": ["d2t"]}, "lacks a tensor d2t"),
        ({LAYER_IDS: [2, 16, 29]}, "the model has 8 layers"),
        ({LAYER_IDS: [2, 2, 3]}, "They must differ"),
        ({LAYER_IDS: "2"}, LAYER_IDS),
        ({"num_hidden_layers": 2}, "num_hidden_layers = 2"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state = False"),
        ({"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step = 4"),
        ({"norm_before_fc": True, "fc_norm": True}, "both norm_before_fc and fc_norm"),
        ({"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "needs an EAGLE-3 head"),
        ({"speculators_model_type": "dflash"}, "its model is 'dflash'"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_cause(keys, problem, llama, tmp_path):
    folder, target = llama
    with pytest.raises(StartupError, match=problem):
        config_of_head(folder, EagleHead(target, [2, 4, 5], known_ids=SOME_IDS).save_as_specforge(tmp_path, **keys))


@pytest.mark.parametrize("ids", [[1, 1, 2], [-1, 1, 2], [0, 1, 10**6]])
def test_a_reduced_vocabulary_must_name_different_tokens_of_the_targets(ids, llama, tmp_path):
    folder, target = llama
    with pytest.raises(StartupError, match="d2t must give 3 different ids"):
        config_of_head(folder, EagleHead(target, [2, 4, 5], known_ids=ids).save_as_specforge(tmp_path))


def test_a_head_is_not_taken_for_a_model_nor_a_model_for_a_head(llama, tmp_path):
    folder, target = llama
    EagleHead(target, [2, 4, 5]).save_as_specforge(tmp_path, architectures=["LlamaForCausalLM"])
    with pytest.raises(StartupError, match='"method": "eagle3"'):
        config_of_head(folder, {"model": str(tmp_path)})
    with pytest.raises(StartupError, match="needs an EAGLE-3 head"):
        config_of_head(folder, {"method": "eagle3", "model": str(folder)})


def flag_for_a_70b(folder):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    vocabularies = {"vocab_size": 128256, "draft_vocab_size": 32000}
    config = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1} | sizes | vocabularies
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return f"--speculative-config={json.dumps({'method': 'eagle3', 'model': str(folder)})}"


def test_plan_counts_the_head_and_its_share_of_each_page(tmp_path, capsys):
    command = ["plan", folder_for("llama-3.3-70b", tmp_path), "--gpu=H100", "-tp=4", flag_for_a_70b(tmp_path / "head")]
    assert main(command) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Weights, in bfloat16 33.51 GiB" in lines  # 32.86, and a quarter of 1,402,994,688 weights: no embedding.
    assert "one context of 131,072 tokens takes 10.12 GiB" in lines  # 81 layers, for 80.


@needs_cuda_plugin
@exhaustive
@pytest.mark.parametrize("bucket", [8, 256])
def test_the_tapped_target_and_the_head_compile_for_a_gpu_and_copy_no_weights(bucket, tmp_path):
    # With the default slots, the kept states would be as many as a matrix's weights, and be taken for a copy of it.
    flags = "-tp=4", "--max-num-seqs=64", flag_for_a_70b(tmp_path / "head")
    programs = "forward", "draft"
    config = PUBLISHED / "llama-3.3-70b.json"
    report = report_of("tests.runtime.compile_step", config, 90, "H100", bucket, ",".join(programs), *flags)
    assert report["forward"]["matmuls"] == 4 + 1  # The layers are still one loop.
    assert report["forward"]["aliased_bytes"] >= report["cache_bytes"]
    for program in map(report.get, programs):
        assert program["copied_weights"] == []
        assert program["temporary_bytes"] < MOST_TEMPORARY_BYTES
        assert (program["branches"], program["loops_of_unknown_length"], program["host_transfers"]) == (0, 0, 0)
