"""The tensors of a safetensors checkpoint, in one file or in shards."""

from collections.abc import Callable
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.errors import StartupError
from jaxserve.model_files import ModelFiles

_INDEX = "model.safetensors.index.json"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class TensorFiles:
    def __init__(self, files: ModelFiles, on_progress: Callable[[], None]) -> None:
        index = files.read_json(_INDEX).get("weight_map")
        if index is not None and not (isinstance(index, dict) and all(isinstance(v, str) for v in index.values())):
            raise StartupError(f"The weight_map in {_INDEX} must map tensors' names to files' names.")
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._types: dict[str, str] = {}
        for filename in sorted(set(index.values())) if index else ["model.safetensors"]:
            path = files.fetch(filename)
            try:
                with safe_open(path, framework="numpy") as file:
                    for name in file.keys():  # noqa: SIM118
                        # The index decides where a tensor comes from: shards may hold leftovers.
                        if not index or index.get(name) == filename:
                            header = file.get_slice(name)
                            self._paths[name] = path
                            self.shapes[name], self._types[name] = tuple(header.get_shape()), header.get_dtype()
            except (SafetensorError, OSError) as error:
                raise StartupError(
                    f"{path} is truncated or damaged ({error}). Delete it and fetch it again."
                ) from error
            on_progress()

    def read(self, name: str) -> np.ndarray:
        if self._types[name] not in _FLOAT_TYPES:
            raise StartupError(f"The tensor {name} is of type {self._types[name]}; only plain floats are supported.")
        # Opened anew each time, so that the pages of the file that were read are let go.
        with safe_open(self._paths[name], framework="numpy") as file:
            return file.get_tensor(name)

    def differ(self, first: str, second: str) -> bool:
        """Whether the checkpoint holds both tensors, with other values in each."""
        both = first in self.shapes and second in self.shapes
        return both and not np.array_equal(self.read(first), self.read(second))
