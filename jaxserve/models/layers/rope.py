"""Rotary position embeddings, and the ways in which checkpoints stretch them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxserve.errors import StartupError, brief
from jaxserve.pallas_kernels.rowwise_xla import Rotation, XlaRowwise

type _Settings = dict[str, Any]

ROPE_KEYS = frozenset(
    [
        *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
        *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
        *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
        # These change nothing in text.
        *("max_position_embeddings", "finetuned", "mrope_section", "mrope_interleaved"),
    ]
)
"""What `Rope.from_json` understands within `rope_scaling` and `rope_parameters`."""


@dataclass(frozen=True, kw_only=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float
    context_length: int
    interleaved: bool = False
    short_context: int | None = None
    short_frequencies: tuple[float, ...] | None = None
    """LongRoPE's, for every token of a sequence that is no longer than `short_context`."""

    @classmethod
    def from_json(
        cls, config: dict[str, Any], *, head_dim: int, trained_length: int, interleaved: bool = False
    ) -> "Rope":
        """Read `rope_scaling` (with `type` or `rope_type`), `rope_parameters` and `rope_theta`."""
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        try:
            settings: _Settings = {"rope_theta": 10000.0, "original_max_position_embeddings": trained_length}
            for source in config, config.get("rope_parameters") or {}, given:
                settings |= {key: value for key, value in source.items() if value is not None}
            kind = given.get("rope_type") or given.get("type") or "default"
            if kind not in _STRETCHES:
                raise StartupError(f"The RoPE type {brief(kind)} is not supported. Supported: {', '.join(_STRETCHES)}.")
            share = 1 if kind == "proportional" else settings.get("partial_rotary_factor", 1)
            width = int(head_dim * share)
            original = trained_length
            if not 0 < width <= head_dim or width % 2:
                raise ValueError(f"partial_rotary_factor leaves {width} of {head_dim} dimensions to be turned in pairs")
            plain = float(settings["rope_theta"]) ** -(np.arange(0, width, 2) / width)
            if kind in ("yarn", "longrope"):
                original = int(settings["original_max_position_embeddings"])
                settings.setdefault("factor", trained_length / original)
            frequencies, magnitude = _STRETCHES[kind](plain, settings)
            length = max(trained_length, int(original * settings["factor"])) if kind == "yarn" else trained_length
            rope = cls(
                frequencies=tuple(frequencies.tolist()),
                magnitude=float(magnitude),
                context_length=length,
                interleaved=interleaved,
            )
            if kind == "longrope":
                short = tuple((plain / settings["short_factor"]).tolist())
                rope = replace(rope, short_frequencies=short, short_context=original)
        except StartupError:
            raise
        except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            raise StartupError(f"The RoPE settings in config.json, {brief(given)}, are faulty: {error!r}.") from error
        return rope

    def at(
        self, positions: Int[Array, " tokens"], is_long: Bool[Array, " tokens"] | None, kernels: XlaRowwise
    ) -> Rotation:
        """`is_long` marks the tokens of sequences that have outgrown the short context. None stands for no token."""

        def angles(frequencies: tuple[float, ...]) -> tuple[Array, Array]:
            return kernels.rope_angles(positions, jnp.asarray(frequencies, jnp.float32), self.magnitude)

        cosines, sines = angles(self.short_frequencies or self.frequencies)
        if self.short_frequencies and is_long is not None:
            long_cosines, long_sines = angles(self.frequencies)
            chosen = is_long.reshape(-1, *[1] * (cosines.ndim - 1))
            cosines, sines = jnp.where(chosen, long_cosines, cosines), jnp.where(chosen, long_sines, sines)
        return Rotation(cosines, sines, self.interleaved)

    def along_axes(self, positions: Int[Array, "axes tokens"], axes: tuple[int, ...], kernels: XlaRowwise) -> Rotation:
        """For tokens that have several positions each. `axes` says which of them each frequency turns with."""
        every = self.at(positions.ravel(), None, kernels)
        is_own = [np.equal(axes, axis) for axis in range(len(positions))]
        cosines, sines = (jnp.select(is_own, jnp.split(table, len(positions))) for table in (every.cos, every.sin))
        return Rotation(cosines, sines, self.interleaved)


@dataclass(frozen=True, kw_only=True)
class QueryGrowth:
    """Llama 4's way to keep attention sharp in a long context: queries grow with the log of the periods before them."""

    rate: float
    period: int

    def at(self, positions: Int[Array, " tokens"], context_length: int) -> Float[Array, "tokens 1 1"]:
        scales = 1 + self.rate * np.log1p(np.arange(context_length // self.period + 1))
        return jnp.asarray(scales, jnp.float32).at[positions // self.period].get(mode="clip")[:, None, None]


def _blend(frequencies: np.ndarray, factor: float, kept: np.ndarray) -> np.ndarray:
    """Slow each frequency down by `factor`, except for the share of it that is `kept`."""
    kept = np.clip(kept, 0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def _llama3(frequencies: np.ndarray, settings: _Settings) -> tuple[np.ndarray, float]:
    turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    return _blend(frequencies, settings["factor"], (turns - low) / max(high - low, 1e-9)), 1.0


def _yarn(frequencies: np.ndarray, settings: _Settings) -> tuple[np.ndarray, float]:
    factor, pairs = settings["factor"], len(frequencies)

    def pair_that_turns(times: float) -> float:
        wavelength = settings["original_max_position_embeddings"] / times
        return pairs * math.log(wavelength / (2 * math.pi)) / math.log(settings["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(settings.get("beta_fast") or 32), pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs) - first) / (last - first or 0.001)
    weights = settings.get("mscale"), settings.get("mscale_all_dim")
    magnitude = gain(weights[0]) / gain(weights[1]) if weights[0] and weights[1] else gain(1)
    magnitude *= settings.get("attn_factor", 1)  # YaRN's authors' name, which vLLM knows and transformers does not.
    return _blend(frequencies, factor, kept), settings.get("attention_factor", magnitude)


def _longrope(frequencies: np.ndarray, settings: _Settings) -> tuple[np.ndarray, float]:
    growth = math.log(max(settings["factor"], 1)) / math.log(settings["original_max_position_embeddings"])
    return frequencies / settings["long_factor"], settings.get("attention_factor", math.sqrt(1 + growth))


def _proportional(frequencies: np.ndarray, settings: _Settings) -> tuple[np.ndarray, float]:
    """The frequencies are a whole head's, and the slowest pairs are not turned."""
    num_turned = int(settings.get("partial_rotary_factor", 1) * len(frequencies))
    return np.where(np.arange(len(frequencies)) < num_turned, frequencies / settings.get("factor", 1), 0), 1.0


_STRETCHES: dict[str, Callable[[np.ndarray, _Settings], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "mrope": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, settings: (frequencies / settings["factor"], 1.0),
    # Dynamic scaling changes nothing within the trained length, and past it would invalidate cached keys.
    "dynamic": lambda frequencies, _: (frequencies, 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
