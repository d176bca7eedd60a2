"""Every option, declared once. The command line and `LLM`'s keywords are derived from these classes."""

import json
import math
import os
import types
import typing
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from jaxserve.errors import StartupError, brief


def option(
    default: Any, description: str, *, group: str, at_least: float | None = None, short: str | None = None
) -> Any:
    metadata = {"help": description, "group": group, "at_least": at_least, "short": short}
    return field(default=default, metadata=metadata, kw_only=default is not MISSING)


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type that is not a union."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def _fits(value: Any, kind: Any) -> bool:
    if typing.get_origin(kind) is Literal:
        return value in typing.get_args(kind)
    if isinstance(value, bool):
        return kind is bool
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, typing.get_origin(kind) or kind)


def _check(args: Any) -> None:
    for declared in fields(args):
        value = getattr(args, declared.name)
        if isinstance(value, os.PathLike):
            setattr(args, declared.name, value := os.fspath(value))
        kinds = alternatives(declared.type)
        if not any(_fits(value, kind) for kind in kinds):
            allowed = " or ".join(
                f"one of {typing.get_args(kind)}" if typing.get_origin(kind) is Literal else kind.__name__
                for kind in kinds
            )
            raise StartupError(f"{declared.name} must be {allowed}, and is {brief(value)}.")
        least = declared.metadata["at_least"]
        if least is not None and value is not None and value < least:
            raise StartupError(f"{declared.name} must be at least {least}, and is {value}.")


def _complete_speculation(given: dict[str, Any]) -> dict[str, Any]:
    """Check vLLM's keys, and fill in those that are left out."""
    given = {key: value for key, value in given.items() if value is not None}
    if (method := given.pop("method", given.get("model"))) != "ngram" or given.pop("model", method) != method:
        raise StartupError(
            f"speculative_config has the method {brief(method)}. Only ngram, with no model, is supported."
        )
    shortest, longest = given.get("prompt_lookup_min"), given.get("prompt_lookup_max")
    defaults = {"num_speculative_tokens": 7, "prompt_lookup_min": 3, "prompt_lookup_max": 5}
    for key, value in given.items():
        if key not in defaults:
            raise StartupError(f"speculative_config has the key {brief(key)}. It takes method, {', '.join(defaults)}.")
        if type(value) is not int or not 1 <= value <= 64:
            raise StartupError(f"{key} in speculative_config must be an integer from 1 to 64, and is {brief(value)}.")
    shortest, longest = shortest or min(longest or 3, 3), longest or max(shortest or 5, 5)
    if shortest > longest:
        raise StartupError(f"prompt_lookup_min is {shortest}, which is more than prompt_lookup_max, {longest}.")
    return {"method": method} | defaults | given | {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}


@dataclass
class EngineArgs:
    """What to run and how. An option left at None is chosen from the model and the device."""

    model: str = option(MISSING, "A Hugging Face name or a folder.", group="Model")
    revision: str | None = option(None, "The branch, tag or commit to download.", group="Model")
    download_dir: str | None = option(None, "Where downloads go. Default: the Hugging Face cache.", group="Model")
    tokenizer: str | None = option(None, "Take the tokenizer from this name or folder instead.", group="Model")
    skip_tokenizer_init: bool = option(False, "Run without a tokenizer: token ids in and out.", group="Model")
    chat_template: str | None = option(None, "A Jinja chat template, or a file that holds one.", group="Model")
    load_format: Literal["auto", "safetensors", "dummy"] = option(
        "auto", "dummy makes random weights, for benchmarks.", group="Model"
    )
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = option(
        "auto", "The type of the weights and the cache. auto keeps a 16-bit checkpoint's, else bfloat16.", group="Model"
    )
    quantization: (
        Literal["int8", "fp8", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "mxfp4"] | None
    ) = option(
        None,
        "int8 and fp8 quantise a plain checkpoint as it loads. A quantised one is detected, and need not be named.",
        group="Model",
        short="-q",
    )
    hf_overrides: dict[str, Any] | None = option(None, "Values that replace those in config.json.", group="Model")
    max_model_len: int | None = option(
        None,
        "The most tokens of prompt plus output. Default: the model's context, or what the pool holds.",
        group="Model",
        at_least=2,
    )
    generation_config: Literal["auto", "vllm"] = option(
        "auto", "auto takes sampling defaults from generation_config.json; vllm keeps neutral ones.", group="Model"
    )
    seed: int | None = option(None, "Seeds the requests that bring no seed. Default: random.", group="Model")
    max_logprobs: int = option(20, "The most alternatives a request may ask logprobs for.", group="Model", at_least=0)

    tensor_parallel_size: int = option(
        1, "Shard the model over this many devices.", group="Devices and memory", at_least=1, short="-tp"
    )
    enable_expert_parallel: bool = option(
        False, "Give each device whole experts, and not a share of every one.", group="Devices and memory", short="-ep"
    )
    gpu_memory_utilization: float = option(
        0.9, "The share of each GPU's memory to use, up to 1.", group="Devices and memory", at_least=0.01
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        "The pool's size on each device. Default: the GPU's spare memory; on a CPU, 2 GiB in all.",
        group="Devices and memory",
        at_least=1,
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = option(
        "auto", "auto keeps keys and values in dtype; fp8 halves their size.", group="Devices and memory"
    )
    num_gpu_blocks_override: int | None = option(
        None, "The pool's size in pages, on any device.", group="Devices and memory", at_least=1
    )
    swap_space: float = option(
        0.0, "GiB of host memory for pages that are evicted from the pool.", group="Devices and memory", at_least=0
    )
    block_size: Literal[16, 32, 64] = option(16, "Tokens in a page.", group="Devices and memory")
    attention_backend: Literal["auto", "pallas", "xla"] = option(
        "auto", "auto uses the Pallas kernel on a GPU where it passes its check.", group="Devices and memory"
    )
    matmul_backend: Literal["auto", "pallas", "xla"] = option(
        "auto", "The same, for quantised weights and for experts.", group="Devices and memory"
    )

    max_num_seqs: int | None = option(
        None,
        "The most sequences that run at once. Default: 256; on a CPU, 64; fewer if recurrent state needs it.",
        group="Scheduling",
        at_least=1,
    )
    max_num_batched_tokens: int | None = option(
        None, "The most tokens in a step. Default: 4096; on a CPU, 512.", group="Scheduling", at_least=1
    )
    enable_prefix_caching: bool = option(True, "Reuse the pages of prompts seen before.", group="Scheduling")
    async_scheduling: bool = option(True, "Plan each step while the one before it runs.", group="Scheduling")
    speculative_config: dict[str, Any] | None = option(
        None,
        """Draft tokens by lookup in a sequence's own text: {"method": "ngram", "num_speculative_tokens": 7}.""",
        group="Scheduling",
    )

    enable_lora: bool = option(False, "Let requests use LoRA adapters.", group="Adapters")
    max_loras: int = option(4, "The most adapters in one step. Others wait their turn.", group="Adapters", at_least=1)
    max_lora_rank: int = option(32, "The highest rank that an adapter may have.", group="Adapters", at_least=1)

    step_timeout: float | None = option(
        None,
        "Seconds without a finished step before the core is replaced. Default: scaled from measured steps.",
        group="Recovery",
        at_least=0.1,
    )
    standby_core: bool = option(True, "Keep a spare process ready, so that recovery is quick.", group="Recovery")
    incident_dir: str | None = option(
        None, "Where incident reports go. Default: incidents/ in the cache folder.", group="Recovery"
    )
    incident_prompts: bool = option(False, "Include the suspects' prompts in incident reports.", group="Recovery")

    disable_log_stats: bool = option(False, "Do not log a line of statistics every 10 s.", group="Diagnosis")
    profile_dir: str | None = option(None, "Write a Perfetto trace of every step to this folder.", group="Diagnosis")

    def __post_init__(self) -> None:
        _check(self)
        try:
            self.hf_overrides = json.loads(json.dumps(self.hf_overrides))
        except (TypeError, ValueError, RecursionError) as error:
            raise StartupError(f"hf_overrides must hold only what JSON can: {error}.") from error
        if not self.enable_lora and (self.max_loras, self.max_lora_rank) != (
            EngineArgs.max_loras,
            EngineArgs.max_lora_rank,
        ):
            raise StartupError("max_loras and max_lora_rank need enable_lora.")
        if self.speculative_config is not None:
            self.speculative_config = _complete_speculation(self.speculative_config)
        if self.gpu_memory_utilization > 1:
            raise StartupError(f"gpu_memory_utilization must be at most 1, and is {self.gpu_memory_utilization}.")
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise StartupError("kv_cache_memory_bytes and num_gpu_blocks_override both size the pool. Pass one.")
        if self.skip_tokenizer_init and (self.tokenizer or self.chat_template):
            raise StartupError(
                "skip_tokenizer_init leaves no use for tokenizer or chat_template. Pass one or the other."
            )


@dataclass
class AsyncEngineArgs(EngineArgs):
    """The same options, under the name that vLLM gives them for its asynchronous engine."""


@dataclass
class ServerArgs:
    """Options of the HTTP server alone."""

    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 opens it to the network.", group="Server")
    port: int = option(8000, "The port to listen on. 0 picks a free one.", group="Server", at_least=0)
    served_model_name: list[str] | None = option(None, "The model's names in the API. Default: MODEL.", group="Server")
    api_key: list[str] | None = option(
        None, "Require one of these keys. Default: $JAXSERVE_API_KEY or $VLLM_API_KEY.", group="Server"
    )
    max_queued_requests: int = option(
        1024, "Answer 429 once this many sequences wait for their turn.", group="Server", at_least=0
    )
    shutdown_timeout: float = option(
        30.0, "Seconds that requests get to finish on SIGTERM.", group="Server", at_least=0
    )

    lora_modules: list[str] | None = option(
        None, "Adapters to serve, each as NAME=PATH. A request names one as its model.", group="Served adapters"
    )
    enable_lora_loading: bool = option(
        False, "Let clients load adapters from the server's disk or the hub, and unload them.", group="Served adapters"
    )

    enable_auto_tool_choice: bool = option(
        True,
        "Let the model decide whether to call a tool. If off, tool_choice auto is refused.",
        group="Tools and reasoning",
    )
    tool_call_parser: (
        Literal[
            "hermes",
            "llama3_json",
            "llama4_json",
            "mistral",
            "qwen3_coder",
            "qwen3_xml",
            "phi4_mini_json",
            "glm4",
            "openai",
            "json",
        ]
        | None
    ) = option(
        None, "The format of the model's tool calls. Default: found from the checkpoint.", group="Tools and reasoning"
    )
    reasoning_parser: Literal["qwen3", "deepseek_r1", "glm45", "mistral", "openai_gptoss", "none"] | None = option(
        None, "The format of the model's reasoning. Default: found from the checkpoint.", group="Tools and reasoning"
    )

    def __post_init__(self) -> None:
        _check(self)
        if faulty := [entry for entry in self.lora_modules or () if not all(entry.partition("="))]:
            raise StartupError(f"Each of lora_modules must be NAME=PATH, and one is {brief(faulty[0])}.")
        if self.port > 65535:
            raise StartupError(f"port must be at most 65535, and is {self.port}.")
        if self.api_key is not None and not (self.api_key and all(self.api_key)):
            raise StartupError("api_key is empty. Pass a key, or leave the option out to serve without one.")


def cache_dir() -> Path:
    """Where compiled programs, prepared tokenizers and incident reports are kept."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("JAXSERVE_CACHE_DIR") or base / "jaxserve")
