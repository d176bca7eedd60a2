"""Rotary position embeddings, and the ways in which checkpoints stretch them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxserve.errors import StartupError, brief

type Rotation = tuple[Float[Array, "tokens 1 pairs"], Float[Array, "tokens 1 pairs"]]
type _Settings = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float
    context_length: int

    @classmethod
    def from_json(cls, config: dict[str, Any], *, head_dim: int, trained_length: int) -> "Rope":
        """Read `rope_scaling` (with `type` or `rope_type`), `rope_parameters` and `rope_theta`."""
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        try:
            defaults = {"rope_theta": 10000.0, "original_max_position_embeddings": trained_length}
            settings = defaults | {key: value for key, value in (config | given).items() if value is not None}
            kind = given.get("rope_type") or given.get("type") or "default"
            if kind not in _STRETCHES:
                raise StartupError(f"The RoPE type {brief(kind)} is not supported. Supported: {', '.join(_STRETCHES)}.")
            if settings.get("partial_rotary_factor", 1) != 1:
                raise StartupError("config.json sets partial_rotary_factor, which this architecture does not have.")
            plain = float(settings["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
            frequencies, magnitude = _STRETCHES[kind](plain, settings)
            length = trained_length
            if kind == "yarn":
                length = max(length, int(settings["original_max_position_embeddings"] * settings["factor"]))
        except StartupError:
            raise
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            raise StartupError(f"The RoPE settings in config.json, {brief(given)}, are faulty: {error!r}.") from error
        return cls(frequencies=tuple(frequencies.tolist()), magnitude=float(magnitude), context_length=length)

    def at(self, positions: Int[Array, " tokens"]) -> Rotation:
        angles = positions[:, None, None] * jnp.asarray(self.frequencies, jnp.float32)
        return jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude


def rotate(heads: Float[Array, "tokens heads head_dim"], rotation: Rotation) -> Float[Array, "tokens heads head_dim"]:
    cos, sin = rotation
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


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
    return _blend(frequencies, factor, kept), settings.get("attention_factor", magnitude)


_STRETCHES: dict[str, Callable[[np.ndarray, _Settings], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, settings: (frequencies / settings["factor"], 1.0),
    # Dynamic scaling changes nothing within the trained length, and past it would invalidate cached keys.
    "dynamic": lambda frequencies, _: (frequencies, 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
