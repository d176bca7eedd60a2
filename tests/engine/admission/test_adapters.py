"""LoRA through the whole engine and over HTTP, against peft."""

import json
import os
import shutil
import signal

import httpx
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from jaxserve import LLM, InvalidRequestError, LoRARequest
from jaxserve.bench.server_process import ServerProcess
from tests.adapters import save_adapter
from tests.engines import TINY, flags, greedy, random_prompts, stats_of
from tests.models.tiny_families import CONFIGS, save_family
from tests.reference import Reference

OPTIONS = TINY | {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
SETTINGS = [
    {},
    {"r": 8, "use_rslora": True},
    {"rank_pattern": {"o_proj": 2, "c_fc": 2}, "alpha_pattern": {"o_proj": 9, "c_fc": 9}},
]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("phi3", {"tensor_parallel_size": 4, "quantization": "int8"}),
        pytest.param("qwen3.5", {"tensor_parallel_size": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following .*_pattern keys")
def test_three_adapters_take_turns_in_two_slots_beside_the_base_model(quick_cores, family, options, tmp_path):
    base = save_family(CONFIGS[family](), tmp_path / "base")
    with torch.no_grad():
        for name, weight in base.named_parameters():
            if "quantization" in options and "proj" in name:
                scales = weight.abs().amax(-1, keepdim=True) / 127
                weight.copy_((weight / scales).round() * scales)
    made = [save_adapter(base, tmp_path / str(seed), seed, **settings) for seed, settings in enumerate(SETTINGS)]
    requests, references = zip(*[*made, (None, Reference(base))] * 2, strict=True)
    with LLM(tmp_path / "base", **OPTIONS | options, skip_tokenizer_init=True) as llm:
        outputs = llm.generate(random_prompts(20) * 8, greedy(logprobs=2), lora_request=requests)
    for output, reference in zip(outputs, references, strict=True):
        reference.assert_greedy(output)
    assert [output.num_cached_tokens for output in outputs] == [0] * 4 + [16] * 4


def test_pages_are_shared_only_under_the_same_cache_salt(tiny_llm):
    [prompt] = random_prompts(20, seed=77)
    prompts = [{"prompt_token_ids": prompt, "cache_salt": salt} for salt in ("a", "b", None, "a")]
    assert [tiny_llm.generate(one, greedy(1))[0].num_cached_tokens for one in prompts] == [0, 0, 0, 16]


def test_an_adapter_that_cannot_be_honoured_is_refused_by_name(quick_cores, tiny_model, tiny_reference, tmp_path):
    good, reference = save_adapter(tiny_reference.model, tmp_path / "good")
    tensors, config = load_file(tmp_path / "good/adapter_model.safetensors"), tmp_path / "bad/adapter_config.json"
    first = min(tensors)
    wide = {first: torch.ones(9, 70), first.replace("_A", "_B"): torch.ones(48, 9)}
    faults = {
        "use_dora": ({"use_dora": True}, tensors),
        "only LORA": ({"peft_type": "IA3"}, tensors),
        "lm_head.weight": ({}, tensors | {"base_model.model.lm_head.weight": torch.ones(1)}),
        "matching pair": ({}, {first: tensors[first]}),
        "NaN": ({}, tensors | {first: tensors[first] * torch.nan}),
        "another model": ({}, tensors | {first: torch.ones(4, 5)}),
        "max_lora_rank is 8": ({}, wide),
        "layers.7": ({}, {name.replace(".0.", ".7."): tensor for name, tensor in tensors.items()}),
    }
    with LLM(tiny_model, **OPTIONS) as llm:
        for message, (changes, content) in faults.items():
            shutil.copytree(tmp_path / "good", tmp_path / "bad", dirs_exist_ok=True)
            config.write_text(json.dumps(json.loads(config.read_text()) | changes))
            save_file(content, tmp_path / "bad/adapter_model.safetensors")
            with pytest.raises(InvalidRequestError, match=message):
                llm.generate("a", lora_request=LoRARequest("bad", 1, str(tmp_path / "bad")))
        lost, fine = llm.generate(["a", "a"], greedy(), lora_request=[LoRARequest("lost", 1, str(tmp_path)), good])
        assert stats_of(llm).restarts.total() == 0
    assert "has no adapter_config.json" in str(lost.error)
    reference.assert_greedy(fine)


def test_adapters_are_models_over_http_and_come_back_after_a_crash(tiny_model, tiny_reference, server, tmp_path):
    made = {name: save_adapter(tiny_reference.model, tmp_path / name, seed) for seed, name in enumerate(["a", "b"])}
    options = OPTIONS | {"max_num_batched_tokens": 2, "enable_lora_loading": True, "served_model_name": "base"}
    with ServerProcess(tiny_model, [*flags(options), f"--lora-modules=a={tmp_path / 'a'}"]) as own:
        client, [prompt] = openai.OpenAI(base_url=f"{own.url}/v1", api_key="none"), random_prompts(5)

        def post(route, url=own.url, **body):
            return httpx.post(f"{url}/v1/{route}_lora_adapter", json=body, trust_env=False).status_code

        def complete(model):
            more = {"return_token_ids": True, "ignore_eos": True}
            reply = client.completions.create(model=model, prompt=prompt, temperature=0, max_tokens=6, extra_body=more)
            return reply.choices[0].token_ids

        assert [post("load", lora_name="b", lora_path=str(tmp_path / "b")) for _ in range(2)] == [200, 400]
        assert [model.id for model in client.models.list()] == ["base", "a", "b"]
        assert complete("a") == made["a"][1].generate(prompt, 6) != complete("base")
        os.kill(own.core_pid, signal.SIGKILL)
        assert complete("b") == made["b"][1].generate(prompt, 6)
        (tmp_path / "b/adapter_config.json").unlink()
        with pytest.raises(openai.BadRequestError, match="have changed"):
            complete("b")
        assert [post("unload", lora_name="b") for _ in range(2)] == [200, 404]
        with pytest.raises(openai.NotFoundError):
            complete("b")
        assert own.metrics()["jaxserve:compiles_while_serving_total"] == 0
    assert post("load", server.url, lora_name="b", lora_path=str(tmp_path / "b")) == 404
