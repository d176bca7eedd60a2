"""Which modules are quantised, and how, from a checkpoint's `quantization_config` or the `quantization` option."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NamedTuple

import jax.numpy as jnp
import msgspec

from jaxserve.checkpoints.modelopt import ModelOpt
from jaxserve.errors import StartupError, brief
from jaxserve.models.config import Fields
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.weights import Scheme, find_modules
from jaxserve.pallas_kernels.matmul.matrix import Activations

logger = logging.getLogger(__name__)

_SIGNS_OF_PACKING = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv", "blocks")
_UNSUPPORTED_TENSORS = {
    "embed_tokens.weight_scale": "its embedding",
    "experts.down_proj_weight_scale": "a layer's experts as one tensor",
}
_SIZE = Annotated[int, msgspec.Meta(gt=0)]
_BLOCK = tuple[_SIZE, _SIZE]
_METHODS_BY_OTHER_NAMES = {
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}


class _Rule(NamedTuple):
    """What the config says. Both functions take a module's name as the checkpoint spells it."""

    scheme: Callable[[str], Scheme | None]
    is_left_plain: Callable[[str], bool]
    quantises_activations: bool = False
    """Whether the checkpoint was made for activations in fewer bits."""


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    method: str | None = None
    rule: _Rule | None = field(default=None, repr=False)
    at_load: Scheme | None = None
    packed: Mapping[str, str] | None = field(default=None, repr=False)
    """The modules that the checkpoint holds packed, and its names for them. Until its tensors are known, None."""

    @classmethod
    def from_config(cls, config: dict[str, Any], wanted: str | None) -> "Quantisation":
        nested = Fields(config).get("text_config", dict[str, Any], {})
        keys = "quantization_config", "compression_config"
        given: dict[str, Any] = next(
            filter(None, (Fields(c).get(key, dict[str, Any], None) for c in (config, nested) for key in keys)), {}
        )
        wanted = _METHODS_BY_OTHER_NAMES.get(wanted or "", wanted)
        if not given:
            if wanted not in (None, "int8", "fp8"):
                raise StartupError(f"quantization is {wanted}, and this checkpoint is not quantised. Use int8 or fp8.")
            at_load = Scheme(format="plain", code="int8" if wanted == "int8" else "fp8") if wanted else None
            return cls(method=wanted, at_load=at_load)
        fields = Fields(given)
        method = fields.get("quant_method", str, "compressed-tensors" if "config_groups" in given else "").lower()
        if method not in _RULES:
            raise StartupError(
                f"This checkpoint is quantised with {brief(method or given)}. Supported: {', '.join(_RULES)}."
            )
        if wanted not in (None, method):
            raise StartupError(f"quantization is {wanted}, and this checkpoint is in {method} already. Leave it out.")
        return cls(method=method, rule=_RULES[method](fields))

    def log_activations(self, model: Decoder) -> None:
        """Say how far a model, with its kernels chosen, follows a checkpoint that quantises activations."""
        if not (self.rule and self.rule.quantises_activations):
            return
        forms = [stack.form_in_use for stack in find_modules(model, Matrices) if stack.scheme]
        quantised = sorted({str(form.code) for form in forms if form.activations})
        weight_only = sorted({str(form.code) for form in forms if not form.activations})
        if quantised:
            logger.info("Products in %s quantise their activations too (W8A8).", " and ".join(quantised))
        if weight_only:
            logger.info(
                "%s in %s keep their activations in %s, which is more exact than the checkpoint asks for.",
                "Other products" if quantised else "Products",
                " and ".join(weight_only),
                jnp.dtype(model.layout.dtype).name,
            )

    def knowing(self, tensors: Iterable[tuple[str, str]]) -> "Quantisation":
        """Configs' lists of exceptions are often wrong, so the tensors decide. Each comes as our name and its own."""
        packed = {}
        for name, original in tensors:
            for ending, what in _UNSUPPORTED_TENSORS.items():
                if name.endswith(ending):
                    raise StartupError(f"This checkpoint quantises {what} ({brief(original)}), which is not supported.")
            module, _, kind = name.rpartition(".")
            if kind in _SIGNS_OF_PACKING:
                packed[module] = original.rpartition(".")[0]
        return replace(self, packed=packed)

    def __call__(self, module: str, *, keep_unquantised: bool) -> Scheme | None:
        if self.rule is None:
            return None if keep_unquantised else self.at_load
        if self.packed:
            return self.rule.scheme(self.packed[module]) if module in self.packed else None
        return None if keep_unquantised or self.rule.is_left_plain(module) else self.rule.scheme(module)


def _group_size(fields: Fields) -> int | None:
    return None if fields.values.get("group_size") == -1 else fields.size("group_size", 128)


def _mentioned_in(fields: Fields, *lists: str) -> Callable[[str], bool]:
    patterns = [pattern for name in lists for pattern in fields.get(name, list[str], [])]
    return lambda module: any(fnmatchcase(f".{module}.", f"*.{pattern.strip('.')}.*") for pattern in patterns)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise StartupError(f"The pattern {brief(text)} in quantization_config is faulty: {error}.") from error


def _awq(fields: Fields) -> _Rule:
    fields.get("bits", Literal[4], 4)
    if (version := fields.get("version", str, fields.get("format", str, "gemm")).lower()) != "gemm":
        raise StartupError(f"This AWQ checkpoint has the layout {brief(version)}, and only gemm is supported.")
    scheme = Scheme(format="awq", code="int4", group_size=_group_size(fields), has_zeros=True)
    return _Rule(lambda _: scheme, _mentioned_in(fields, "modules_to_not_convert"))


def _gptq(fields: Fields) -> _Rule:
    def read(fields: Fields) -> Scheme:
        layouts, group_size = Literal["gptq", "gptq_v2"], _group_size(fields)
        if fields.flag("is_marlin_format"):
            raise StartupError("This checkpoint has Marlin's layout, which is not supported. Use the plain GPTQ one.")
        return Scheme(
            format=fields.get("checkpoint_format", layouts, None) or fields.get("format", layouts, "gptq"),
            code="int4" if fields.get("bits", Literal[4, 8]) == 4 else "int8",
            group_size=group_size,
            has_zeros=not fields.get("sym", bool, True),
            is_permuted=fields.flag("desc_act") and group_size is not None,
        )

    usual, dynamic = read(fields), fields.get("dynamic", dict[str, Any], {})
    left_out = [_pattern(key[2:]) for key in dynamic if key.startswith("-:")]
    others = {
        _pattern(key.removeprefix("+:")): read(fields | Fields(dynamic).get(key, dict[str, Any], {}))
        for key in dynamic
        if not key.startswith("-:")
    }
    return _Rule(
        lambda module: next((scheme for pattern, scheme in others.items() if pattern.match(module)), usual),
        lambda module: any(pattern.match(module) for pattern in left_out),
    )


def _compressed_tensors(fields: Fields) -> _Rule:
    def matcher(names: list[str]) -> Callable[[str], bool]:
        literal, patterns = set(names), [_pattern(name[3:]) for name in names if name.startswith("re:")]
        return lambda module: module in literal or any(pattern.match(module) for pattern in patterns)

    def read(group: Fields) -> Scheme:
        weights = Fields(group.get("weights", dict[str, Any]))
        layouts = Literal[
            "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized"
        ]
        layout = group.get("format", layouts, None) or fields.get("format", layouts)
        if layout == "nvfp4-pack-quantized":
            weights.get("num_bits", Literal[4], 4)
            weights.get("symmetric", Literal[True], True)
            return Scheme(format="ct_nvfp4", code="nvfp4", group_size=weights.get("group_size", Literal[16], 16))
        is_packed = layout == "pack-quantized"
        is_float = weights.get("type", Literal["int", "float"], "int") == "float"
        bits = weights.get("num_bits", Literal[8] if is_float else Literal[4, 8], 8)
        strategy = weights.get("strategy", Literal["tensor", "channel", "group", "block"], "group")
        height, width = weights.get("block_structure", _BLOCK) if strategy == "block" else (1, None)
        scheme = Scheme(
            format="packed" if is_packed else "scaled",
            code="fp8" if is_float else "int4" if is_packed and bits == 4 else "int8",
            group_size=_group_size(weights) if strategy == "group" else width,
            has_zeros=not is_float and not weights.get("symmetric", bool, True),
            is_permuted=strategy == "group" and weights.values.get("actorder") in (True, "group", "dynamic"),
            block_height=height,
        )
        inputs = group.get("input_activations", dict[str, Any], {})
        return replace(scheme, activations=_activations(Fields(inputs), scheme)) if inputs else scheme

    if fields.get("sparsity_config", dict[str, Any], {}).get("format", "dense") != "dense":
        raise StartupError("This checkpoint stores sparse weights (sparsity_config), which is not supported.")
    if fields.get("transform_config", dict[str, Any], {}).get("config_groups"):
        raise StartupError("This checkpoint rotates its activations (transform_config), which is not supported.")
    groups = [Fields(group) for group in fields.get("config_groups", dict[str, dict[str, Any]], {}).values()]
    schemes = [(group.get("targets", list[str], []), read(group)) for group in groups if group.values.get("weights")]
    named = [(matcher(targets), scheme) for targets, scheme in schemes]
    usual = next((scheme for targets, scheme in schemes if "Linear" in targets or len(schemes) == 1), None)
    return _Rule(
        lambda module: next((scheme for matches, scheme in named if matches(module)), usual),
        matcher(fields.get("ignore", list[str], [])),
        any(group.values.get("input_activations") for group in groups),
    )


def _activations(inputs: Fields, weights: Scheme) -> Activations | None:
    """None unless W8A8 can round them at least as finely as compressed-tensors' settings do."""
    code = "fp8" if inputs.get("type", str, "int") == "float" else "int8"
    is_symmetric = inputs.get("symmetric", bool, True) and not weights.has_zeros
    if code != weights.code or inputs.get("num_bits", int, 8) != 8 or not is_symmetric or weights.is_permuted:
        return None
    strategy = inputs.get("strategy", str, "tensor")
    if not inputs.values.get("dynamic"):
        return "static" if strategy == "tensor" else None
    has_same_groups = strategy == "group" and inputs.values.get("group_size") == weights.group_size
    return "dynamic" if strategy in ("tensor", "token") or has_same_groups else None


def _fp8(fields: Fields) -> _Rule:
    fields.get("fmt", Literal["e4m3", "float8_e4m3fn"], "e4m3")
    height, width = fields.get("weight_block_size", _BLOCK, (1, None))
    activations = fields.get("activation_scheme", Activations, "dynamic")
    scheme = Scheme(format="scaled", code="fp8", group_size=width, block_height=height, activations=activations)
    is_left_plain = _mentioned_in(fields, "ignored_layers", "modules_to_not_convert")
    return _Rule(lambda _: scheme, is_left_plain, quantises_activations=True)


def _modelopt(fields: Fields) -> _Rule:
    settings = ModelOpt(fields.values)
    return _Rule(settings.scheme, settings.excludes, settings.quantises_activations)


def _mxfp4(fields: Fields) -> _Rule:
    scheme = Scheme(format="mxfp4", code="fp4", group_size=32)
    return _Rule(lambda _: scheme, lambda module: ".experts." not in module)


_RULES = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
