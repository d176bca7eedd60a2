"""vLLM's module paths, such as `jaxserve.lora.request`. Each is made when it is first imported."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

HOMES = {
    "LLM": "vllm_names.llm",
    "LLMEngine": "vllm_names.engines",
    **dict.fromkeys(("AsyncLLM", "AsyncLLMEngine"), "vllm_names.engines"),
    **dict.fromkeys(("EngineArgs", "AsyncEngineArgs", "FlexibleArgumentParser"), "vllm_names.arguments"),
    **dict.fromkeys(("PromptType", "TextPrompt", "TokensPrompt"), "vllm_names.prompts"),
    **dict.fromkeys(("BeamSearchOutput", "BeamSearchSequence"), "vllm_names.beams"),
    **dict.fromkeys(("Metric", "Counter", "Gauge", "Histogram", "Vector"), "vllm_names.metrics"),
    **dict.fromkeys(("cleanup_dist_env_and_memory", "print_embeddings", "random_uuid"), "vllm_names.helpers"),
    "LoRARequest": "files.adapter_files",
    "PoolingParams": "config.pooling",
    "Logprob": "outputs",
}
"""Where each name is defined."""

PATHS = {
    "beam_search": "BeamSearchOutput BeamSearchSequence",
    "distributed": "cleanup_dist_env_and_memory",
    "engine.arg_utils": "EngineArgs AsyncEngineArgs",
    "engine.async_llm_engine": "AsyncLLMEngine",
    "engine.llm_engine": "LLMEngine",
    "entrypoints.llm": "LLM",
    "inputs": "PromptType TextPrompt TokensPrompt",
    "inputs.data": "PromptType TextPrompt TokensPrompt",
    "logprobs": "Logprob",
    "lora.request": "LoRARequest",
    "pooling_params": "PoolingParams",
    "utils": "FlexibleArgumentParser random_uuid",
    "utils.argparse_utils": "FlexibleArgumentParser",
    "utils.print_utils": "print_embeddings",
    "v1.engine.async_llm": "AsyncLLM",
    "v1.engine.llm_engine": "LLMEngine",
    "v1.metrics.reader": "Metric Counter Gauge Histogram Vector",
}


def find(name: str) -> Any:
    return getattr(importlib.import_module(f"jaxserve.{HOMES[name]}"), name)


class VllmPaths:
    """A finder and a loader. It goes last in sys.meta_path, so a real module always wins."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = fullname.partition(".")
        if package != "jaxserve" or not any(f"{known}.".startswith(f"{rest}.") for known in PATHS):
            return None
        return ModuleSpec(fullname, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name in PATHS.get(module.__name__.removeprefix("jaxserve."), "").split():
            setattr(module, name, find(name))
