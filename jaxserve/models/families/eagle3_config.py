"""The config.json of an EAGLE-3 head, as its authors, SpecForge, ModelOpt and speculators each write it."""

from dataclasses import dataclass
from typing import Any, Literal

from jaxserve.errors import StartupError, brief
from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.config_keys import refuse_unread_settings
from jaxserve.models.layers.taps import TapsConfig

_QWEN = "Eagle3Qwen3ForCausalLM"
_ARCHITECTURES = "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", _QWEN
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_ONLY_VALUES = {
    "num_hidden_layers": 1,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
    "logit_scale": 1,
    "bias": False,
}
"""Keys whose other values make a model that is not built here."""


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(ModelConfig):
    """`vocab_size` is the target's."""

    taps: TapsConfig
    norm_before_residual: bool
    norm_output: bool
    """Whether the next draft takes this one's state after the last norm, and not before."""
    draft_vocab_size: int

    # The checkpoint's tensors have the last word on these.
    shares_embedding: bool
    shares_head: bool = False
    target_ids: bytes | None = None
    """For a reduced vocabulary: the target's id of each of the head's tokens, as int32."""


def is_eagle3(given: dict[str, Any]) -> bool:
    fields = Fields(given)
    if "speculators_model_type" in given:
        return given["speculators_model_type"] == "eagle3"
    names = fields.get("architectures", list[str], [])
    is_the_authors = names == ["LlamaForCausalLM"] and "draft_vocab_size" in given
    return is_the_authors or any(name in _ARCHITECTURES for name in names)


def read_eagle3_config(given: dict[str, Any], target: ModelConfig) -> Eagle3Config:
    if not is_eagle3(given):
        kind = given.get("speculators_model_type") or given.get("architectures")
        raise StartupError(
            f"The method eagle3 needs an EAGLE-3 head, and its model is {brief(kind)}. Supported: "
            f"{', '.join(_ARCHITECTURES)}, LlamaForCausalLM with a draft_vocab_size, and eagle3 of speculators."
        )
    outer = Fields(given)
    of_the_layer = Fields(outer.get("transformer_layer_config", dict[str, Any], {}))
    nested = Fields(outer.get("eagle_config", dict[str, Any], {}))
    fields = Fields({"max_position_embeddings": 2048} | given | of_the_layer.values | nested.values)
    _refuse_other_variants(fields)

    hidden_size = fields.size("hidden_size")
    taps = TapsConfig(
        depths=_tap_depths(outer, nested, len(target.layers)),
        hidden_size=fields.size("target_hidden_size", hidden_size),
        norms_together=fields.flag("norm_before_fc"),
        norms_each=fields.flag("fc_norm") or fields.flag("use_aux_norm"),
    )
    if taps.norms_together and taps.norms_each:
        raise StartupError("This EAGLE-3 head has both norm_before_fc and fc_norm, and only one is supported.")
    _refuse_unless_equal("a hidden size", taps.hidden_size, target.hidden_size)
    _refuse_unless_equal("a vocabulary", fields.size("vocab_size"), target.vocab_size)
    draft_vocab_size = fields.size("draft_vocab_size", target.vocab_size)
    if draft_vocab_size > target.vocab_size:
        raise StartupError(f"draft_vocab_size is {draft_vocab_size:,}, more than the model's {target.vocab_size:,}.")

    layer_family = of_the_layer.get("model_type", Literal["llama", "qwen3"], None)
    config = Eagle3Config.from_fields(
        fields,
        taps=taps,
        has_head_norms=layer_family == "qwen3" or _QWEN in outer.get("architectures", list[str], []),
        norm_before_residual=fields.flag("norm_before_residual"),
        norm_output=fields.flag("norm_output"),
        draft_vocab_size=draft_vocab_size,
        shares_embedding=hidden_size == target.hidden_size and not fields.flag("embed_requires_grad"),
        tied_embeddings=False,
        context_length=target.context_length,
    )
    refuse_unread_settings(fields)
    return config


def _refuse_other_variants(fields: Fields) -> None:
    for key, supported in _ONLY_VALUES.items():
        value = fields.values.get(key)
        if value not in (None, supported):
            raise StartupError(f"This EAGLE-3 head has {key} = {brief(value)}, and only {supported} is supported.")


def _refuse_unless_equal(what: str, expected: int, actual: int) -> None:
    if expected != actual:
        raise StartupError(
            f"This EAGLE-3 head is for a model with {what} of {expected:,}, and this model's is {actual:,}. "
            "Name a head that was trained for this model."
        )


def _tap_depths(outer: Fields, nested: Fields, num_layers: int) -> tuple[int, ...]:
    """One key has two meanings: at the top it names layers by their inputs, and in eagle_config by their outputs."""
    by_input = outer.get(_LAYER_IDS, list[int], None) or nested.get("layer_ids", list[int], None)
    by_output = nested.get(_LAYER_IDS, list[int], [])
    depths = by_input or [layer + 1 for layer in by_output] or [2, num_layers // 2, num_layers - 3]
    if len(set(depths)) < len(depths) or not all(0 <= depth <= num_layers for depth in depths):
        raise StartupError(
            f"This EAGLE-3 head takes the states after {brief(depths)} layers, and the model has {num_layers} layers. "
            f"They must differ, and lie within it. Check the head, and its {_LAYER_IDS}."
        )
    return tuple(sorted(depths))
