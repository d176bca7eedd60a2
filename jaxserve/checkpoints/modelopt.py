"""The settings of NVIDIA's Model Optimizer, which `ModelFiles` gathers from hf_quant_config.json and config.json."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Any

import msgspec

from jaxserve.errors import StartupError, brief
from jaxserve.models.tensor_names import canonical_name
from jaxserve.models.weights import Scheme

_MIXED = "MIXED_PRECISION"
_NVFP4 = Scheme(format="mo_nvfp4", code="nvfp4", group_size=16)
_SCHEMES = {
    "FP8": Scheme(format="scaled", code="fp8", activations="static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(format="scaled", code="fp8", activations="dynamic"),
    "FP8_PB_WO": Scheme(format="scaled", code="fp8", group_size=128, block_height=128),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_WEIGHT_ONLY = "FP8_PB_WO", "W4A16_NVFP4", ""


class _Layer(msgspec.Struct):
    quant_algo: str | None
    """None if only the cache was calibrated."""
    group_size: Annotated[int, msgspec.Meta(ge=0)] | None = None

    @property
    def algorithm(self) -> str:
        return (self.quant_algo or "").upper()

    def scheme(self) -> Scheme | None:
        if not self.algorithm:
            return None
        if self.algorithm not in _SCHEMES:
            raise StartupError(
                f"This checkpoint is quantised with ModelOpt's {brief(self.quant_algo)}. "
                f"Supported: {', '.join(_SCHEMES)}, and a {_MIXED} of those."
            )
        scheme = _SCHEMES[self.algorithm]
        if scheme.code == "nvfp4" and self.group_size not in (None, 0, 16):
            raise StartupError(f"This checkpoint's NVFP4 has a group_size of {self.group_size}. Only 16 is supported.")
        if scheme.block_height > 1 and self.group_size:
            return replace(scheme, group_size=self.group_size, block_height=self.group_size)
        return scheme


class _Settings(_Layer):
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    """What config.json calls them."""
    quantized_layers: dict[str, _Layer] | None = None


class ModelOpt:
    """Its methods take a module's name, either as the checkpoint spells it or as the models do."""

    def __init__(self, given: dict[str, Any]) -> None:
        try:
            settings = msgspec.convert(given, _Settings, strict=False)  # vLLM takes a group_size of "16".
        except msgspec.ValidationError as error:
            raise StartupError(
                f"ModelOpt's settings, in hf_quant_config.json or config.json, cannot be used: {error}."
            ) from error
        self._excluded = [_ours(name) for name in (*(settings.exclude_modules or ()), *(settings.ignore or ()))]
        self._usual: Scheme | None = None
        self._layers: dict[str, _Layer] = {}
        if settings.algorithm != _MIXED:
            self._usual = settings.scheme()
        elif settings.quantized_layers:
            self._layers = {_ours(name): layer for name, layer in settings.quantized_layers.items()}
        else:
            raise StartupError(f"ModelOpt's {_MIXED} needs quantized_layers, in hf_quant_config.json or config.json.")
        self.quantises_activations = any(
            layer.algorithm not in _WEIGHT_ONLY for layer in self._layers.values() or [settings]
        )

    def scheme(self, module: str) -> Scheme | None:
        """A layer's algorithm is refused only here, so one in a part that is not served does no harm."""
        name = _ours(module)
        while name and name not in self._layers:  # One entry may stand for all of a layer's experts.
            name = name.rpartition(".")[0]
        return self._layers[name].scheme() if name else self._usual

    def excludes(self, module: str) -> bool:
        """Patterns are wildcards. Those of early releases may name only a part of the path."""
        return any(fnmatchcase(f".{_ours(module)}.", f"*.{pattern}.*") for pattern in self._excluded)


def _ours(name: str) -> str:
    return canonical_name(name) or name
