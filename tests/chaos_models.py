"""`python -m tests.chaos_models DIR` writes the tiny models that the manual's trial of faults uses, with adapters."""

import sys
from pathlib import Path

from tests.adapters import save_adapter
from tests.models.tiny_families import CONFIGS, save_family
from tests.mtp import MtpHead
from tests.tiny_model import _train_tokenizer


def save_models(root):
    for name, family in {"dense": "llama", "moe": "deepseek-v3", "hybrid": "qwen3-next"}.items():
        model = save_family(CONFIGS[family](), root / name)
        _train_tokenizer().save_pretrained(root / name)
        if name == "hybrid":
            MtpHead(model).save_into(root / name)
        for seed, adapter in enumerate("ab"):
            save_adapter(model, root / f"{name}-{adapter}", seed, target_modules=["o_proj"])


if __name__ == "__main__":
    save_models(Path(sys.argv[1]))
