"""Embedders and rerankers of real sizes, planned and compiled for GPUs that are not there."""

import pytest
import transformers as hf

from jaxserve.cli import main
from tests.processes import needs_cuda_plugin, report_of

LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
RERANKER = {"architectures": ["XLMRobertaForSequenceClassification"], "num_labels": 1, "vocab_size": 250002}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "intermediate_size": 12288, "num_key_value_heads": 8}
DEPLOYMENTS = {
    "xlm-roberta": (hf.XLMRobertaConfig(**LARGE, **RERANKER, max_position_embeddings=8194), 89, "L4", "-tp=2"),
    "mpnet": (hf.MPNetConfig(), 86, "A10G"),
    "modernbert": (hf.ModernBertConfig(), 80, "A100-40GB", "--dtype=bfloat16"),
    "qwen3": (hf.Qwen3Config(**QWEN3, dtype="bfloat16"), 90, "H100", "--runner=pooling"),
}


@needs_cuda_plugin
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "bucket"), [("xlm-roberta", 8192), ("mpnet", 8192), ("modernbert", 8192), ("qwen3", 32768)]
)
def test_the_largest_step_compiles_within_the_memory_that_was_planned(name, bucket, tmp_path):
    config, sm, gpu, *flags = DEPLOYMENTS[name]
    config.save_pretrained(tmp_path)
    report = report_of("tests.runtime.compile_step", tmp_path / "config.json", sm, gpu, bucket, "forward", *flags)
    assert report["fits"] and not report["pool_bytes"] and not report["forward"]["host_transfers"]
    assert report["estimated_working_bytes"] / 4 < report["working_bytes"] <= report["estimated_working_bytes"]
    assert ("mosaic_gpu_v2" in report["forward"]["custom_calls"]) == (name == "qwen3")


def test_plan_counts_no_cache_and_says_what_would_fit(tmp_path, capsys):
    DEPLOYMENTS["xlm-roberta"][0].save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--gpu=L4"]) == 0
    printed = capsys.readouterr().out
    assert "It fits, with inputs of up to 8,192 tokens" in printed and "KV cache" not in printed
    assert main(["plan", str(tmp_path), "--gpu=3GiB"]) == 1
    assert "--dtype bfloat16" in capsys.readouterr().out
