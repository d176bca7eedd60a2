"""Refuses a config.json with a setting that would change a model's numbers, and that its family never read.

Other keys are let through, since tools leave many of their own. One that would add or reshape a tensor needs no line
here: the checkpoint is refused by that tensor's name.
"""

from collections.abc import Iterator
from typing import Any

from jaxserve.errors import StartupError, brief
from jaxserve.models.config import Fields
from jaxserve.models.layers.rope import ROPE_KEYS

IDLE_VALUES: dict[str, Any] = {
    # Attention
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": 0,
    "attn_temperature_tuning": False,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "num_kv_shared_layers": 0,
    "query_pre_attn_scalar": None,
    "scale_attn_by_inverse_layer_idx": False,
    "use_bidirectional_attention": False,
    # Positions
    "extrapolation_factor": 1,
    "llama_4_scaling": None,
    "llama_4_scaling_beta": 0,
    "no_rope_layers": [],
    "rope_interleaved": False,
    "rotary_dim": None,
    "rotary_pct": 1,
    # The residual stream and the logits
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "layernorm_full_attention_alpha": 1,
    "layernorm_full_attention_beta": 1,
    "layernorm_mlp_alpha": 1,
    "layernorm_mlp_beta": 1,
    "lm_head_multiplier": 1,
    "logit_scale": 1,
    "logits_scaling": 1,
    "parallel_attn": False,
    "per_layer_config": {},
    "residual_multiplier": 1,
    "use_parallel_residual": False,
    # Experts
    "n_group": 1,
    "routed_scaling_factor": 1,
    "scoring_func": "softmax",
    "swiglu_limit": None,
    "topk_method": "greedy",
}
"""Settings that some models have, each with the value at which it does nothing. Null does nothing either."""


def refuse_unread_settings(fields: Fields) -> None:
    """Call it once a family has read `fields`."""
    known = [(name, name, value) for name, value in fields.values.items() if name in IDLE_VALUES]
    for path, name, value in *known, *_unknown_to_rope(fields.values):
        if name not in fields.read and value not in (None, IDLE_VALUES.get(name)):
            raise StartupError(
                f"config.json sets {brief(path)} to {brief(value)}, which would change the model's numbers, and is "
                "not implemented for this architecture. To serve the model without it, remove it with hf_overrides."
            )


def _unknown_to_rope(config: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Paths, names and values. No tool leaves keys among RoPE's settings, so there every unknown one counts."""
    pending = [(name, config.get(name)) for name in ("rope_scaling", "rope_parameters")]
    while pending:
        path, settings = pending.pop()
        for name, value in settings.items() if isinstance(settings, dict) else ():
            if name in ("full_attention", "sliding_attention"):
                pending.append((f"{path}.{name}", value))
            elif name not in ROPE_KEYS:
                yield f"{path}.{name}", name, value
