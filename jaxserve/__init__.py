"""An LLM inference and serving engine in JAX, where a fault costs at most the request that caused it."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxserve.config import AsyncEngineArgs, EngineArgs
from jaxserve.config.pooling import PoolingParams
from jaxserve.errors import EngineUnavailableError, InvalidRequestError, RequestFailedError, StartupError
from jaxserve.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from jaxserve.sampling_params import GuidedDecodingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from jaxserve.engine.async_engine import AsyncLLMEngine
    from jaxserve.engine.llm import LLM
    from jaxserve.files.adapter_files import LoRARequest

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineUnavailableError",
    "GuidedDecodingParams",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestFailedError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StartupError",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> Any:
    """The engines load on first use, so that the core and `--help` do not pay for them."""
    modules = {"LLM": "engine.llm", "AsyncLLMEngine": "engine.async_engine", "LoRARequest": "files.adapter_files"}
    if name in modules:
        return getattr(importlib.import_module(f"jaxserve.{modules[name]}"), name)
    raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
