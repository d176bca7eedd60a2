"""An LLM inference and serving engine in JAX, where a fault costs at most the request that caused it."""

import sys
from typing import TYPE_CHECKING, Any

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
from jaxserve.sampling_params import (
    BeamSearchParams,
    GuidedDecodingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from jaxserve.vllm_names.paths import VllmPaths, find

if TYPE_CHECKING:
    from jaxserve.files.adapter_files import LoRARequest
    from jaxserve.vllm_names.arguments import AsyncEngineArgs, EngineArgs
    from jaxserve.vllm_names.engines import AsyncLLM, AsyncLLMEngine, LLMEngine
    from jaxserve.vllm_names.llm import LLM
    from jaxserve.vllm_names.prompts import PromptType, TextPrompt, TokensPrompt

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchParams",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineUnavailableError",
    "GuidedDecodingParams",
    "InvalidRequestError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestFailedError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StartupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


sys.meta_path.append(VllmPaths())


def __getattr__(name: str) -> Any:
    """The engines load on first use, so that the core and `--help` do not pay for them."""
    if name in __all__:
        return find(name)
    raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
