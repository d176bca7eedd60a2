"""The engine's options."""

import json
import logging
import os
import re
from dataclasses import MISSING, dataclass
from typing import Any, Literal

from jaxserve.config.generation import check_overrides
from jaxserve.config.options import check_options, option
from jaxserve.config.pictures import idle_limits, read_picture_limit
from jaxserve.config.pooling import read_pooler_config
from jaxserve.config.speculation import complete_speculation
from jaxserve.config.vllm import takes_vllm_keywords
from jaxserve.errors import StartupError, brief
from jaxserve.sampling_params import LogprobsMode

logger = logging.getLogger(__name__)

AS_MUCH_AS_FITS = -1
"""The max_model_len that is spelt `auto`."""
PREFILL, DECODE = "prefill", "decode"
MAY_GIVE_WAY = ("auto", "pallas-mma", False)
"""The values of the kernels' options, and of enforce_eager, that are given up if they fail their check."""


@takes_vllm_keywords
@dataclass
class EngineArgs:
    """What to run and how. An option left at None is chosen from the model and the device.

    vLLM's other keywords are mapped onto these, accepted with a notice, or refused: see docs/reference/vllm-flags.md.
    """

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
        Literal[
            "int8",
            "fp8",
            "awq",
            "awq_marlin",
            "gptq",
            "gptq_marlin",
            "compressed-tensors",
            "mxfp4",
            "modelopt",
            "modelopt_fp4",
            "modelopt_mixed",
        ]
        | None
    ) = option(
        None,
        "int8 and fp8 quantise a plain checkpoint as it loads. A quantised one is detected, and need not be named.",
        group="Model",
        short="-q",
    )
    hf_overrides: dict[str, Any] | None = option(None, "Values that replace those in config.json.", group="Model")
    max_model_len: int | None = option(
        None,
        "The most tokens of prompt plus output. Default: the model's context. auto takes what the pool holds of it.",
        group="Model",
    )
    generation_config: Literal["auto", "vllm"] = option(
        "auto", "auto takes sampling defaults from generation_config.json; vllm keeps neutral ones.", group="Model"
    )
    override_generation_config: dict[str, Any] | None = option(
        None,
        """Sampling defaults that replace the model's: {"temperature": 0.6}. A server's max_new_tokens is a cap.""",
        group="Model",
    )
    seed: int | None = option(None, "Seeds the requests that bring no seed. Default: random.", group="Model")
    max_logprobs: int = option(20, "The most alternatives a request may ask logprobs for.", group="Model", at_least=0)
    logprobs_mode: LogprobsMode = option(
        "raw_logprobs",
        "processed reports them after penalties, bans, temperature and filters. logits leaves out the softmax.",
        group="Model",
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "Whether the model generates, or only embeds or classifies. auto reads its folder.", group="Model"
    )
    convert: Literal["auto", "none", "embed", "classify"] = option(
        "auto", "embed makes any model an embedder. classify insists on a classifier.", group="Model"
    )
    pooler_config: dict[str, Any] | None = option(
        None,
        "Replaces the folder's pooling_type (CLS, MEAN, LAST), use_activation, dimensions, logit_mean or logit_sigma.",
        group="Model",
    )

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
    swap_space: float | None = option(
        None,
        "GiB of host memory a replica, for pages that outlive the pool or core; 0 is none. Default: by what is free.",
        group="Devices and memory",
        at_least=0,
    )
    device: Literal["auto", "cuda", "cpu"] = option(
        "auto", "auto takes NVIDIA GPUs if the machine has any, and otherwise the CPU.", group="Devices and memory"
    )
    block_size: Literal[16, 32, 64] = option(16, "Tokens in a page.", group="Devices and memory")
    attention_backend: Literal["auto", "pallas", "pallas-mma", "native", "xla"] = option(
        "auto",
        "auto uses Pallas on a GPU and the native kernel on a CPU, if it passes its check. pallas-mma avoids wgmma.",
        group="Devices and memory",
    )
    matmul_backend: Literal["auto", "pallas", "pallas-mma", "native", "xla"] = option(
        "auto", "The same for matmuls. pallas-mma also keeps activations in 16 bits.", group="Devices and memory"
    )
    dense_matmul: Literal["auto", "pallas", "xla"] = option(
        "auto",
        "Who multiplies a GPU's plain, dense weights. auto takes Pallas before jax 0.12.1, or if measured to be cheap.",
        group="Devices and memory",
    )
    cpu_kernels: Literal["auto", "amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon", "xla"] = option(
        "auto",
        "The native kernels' instruction set. auto takes the fastest, and xla turns them all off.",
        group="Devices and memory",
    )
    enforce_eager: bool = option(
        False, "Launch a GPU's kernels one by one, and not as a CUDA graph for each step.", group="Devices and memory"
    )

    data_parallel_size: int = option(
        1, "Run this many replicas, each on its own devices.", group="Replicas and hosts", at_least=1, short="-dp"
    )
    replica_roles: str | None = option(
        None,
        "Each replica's job, as in prefill,decode,decode. Default: all do both.",
        group="Replicas and hosts",
    )
    nnodes: int = option(1, "Shard the model over this many hosts.", group="Replicas and hosts", at_least=1)
    node_rank: int = option(0, "This host's number. Host 0 takes the requests.", group="Replicas and hosts", at_least=0)
    master_addr: str = option("127.0.0.1", "The address of host 0.", group="Replicas and hosts")
    master_port: int = option(
        29501, "The port on which host 0 meets the others.", group="Replicas and hosts", at_least=1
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
    scheduling_policy: Literal["fcfs", "priority"] | None = option(
        None,
        "priority lets any request go first, and fcfs refuses priorities. Default: over HTTP, one may only go later.",
        group="Scheduling",
    )
    enable_prefix_caching: bool = option(True, "Reuse the pages of prompts seen before.", group="Scheduling")
    async_scheduling: bool = option(True, "Plan each step while the one before it runs.", group="Scheduling")
    speculative_config: dict[str, Any] | None = option(
        None,
        """Draft by the method ngram, draft_model, mtp or eagle3: {"method": "ngram", "num_speculative_tokens": 7}.""",
        group="Scheduling",
    )

    enable_lora: bool = option(False, "Let requests use LoRA adapters.", group="Adapters")
    max_loras: int = option(4, "The most adapters in one step. Others wait their turn.", group="Adapters", at_least=1)
    max_lora_rank: int = option(32, "The highest rank that an adapter may have.", group="Adapters", at_least=1)

    limit_mm_per_prompt: dict[str, Any] | None = option(
        None,
        """The most pictures in a prompt: {"image": 4}. 0 leaves the vision tower unloaded. Default: 999.""",
        group="Pictures",
    )
    language_model_only: bool = option(False, "The same as a limit of 0 pictures.", group="Pictures")
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, """Replaces settings of the model's image processor: {"max_pixels": 1000000}.""", group="Pictures"
    )
    allowed_media_domains: list[str] | None = option(
        None, "Fetch pictures from these hosts alone, which may be private. Default: any public one.", group="Pictures"
    )
    allowed_local_media_path: str | None = option(
        None, "Let file:// URLs read pictures from this folder. Default: none may be read.", group="Pictures"
    )

    step_timeout: float | None = option(
        None,
        "Seconds without a finished step before the core is replaced. Default: scaled from measured steps.",
        group="Recovery",
        at_least=0.1,
    )
    standby_core: bool = option(True, "Keep a spare process ready, so that recovery is quick.", group="Recovery")
    keep_weights: bool = option(
        True,
        "Keep the weights in the host's memory if there is room, so that a new core reads no file.",
        group="Recovery",
    )
    incident_dir: str | None = option(
        None, "Where incident reports go. Default: incidents/ in the cache folder.", group="Recovery"
    )
    incident_prompts: bool = option(False, "Include the suspects' prompts in incident reports.", group="Recovery")

    disable_log_stats: bool = option(False, "Do not log a line of statistics every 10 s.", group="Diagnosis")
    profile_dir: str | None = option(None, "Write a Perfetto trace of every step to this folder.", group="Diagnosis")

    def __post_init__(self) -> None:
        check_options(self)
        if self.asked_context is not None and self.asked_context < 2:
            raise StartupError(f"max_model_len must be at least 2, or auto, and is {self.max_model_len}.")
        try:
            self.hf_overrides = json.loads(json.dumps(self.hf_overrides))
        except (TypeError, ValueError, RecursionError) as error:
            raise StartupError(f"hf_overrides must hold only what JSON can: {error}.") from error
        if not self.enable_lora and (self.max_loras, self.max_lora_rank) != (
            EngineArgs.max_loras,
            EngineArgs.max_lora_rank,
        ):
            logger.warning("max_loras and max_lora_rank have no effect without enable_lora.")
            self.max_loras, self.max_lora_rank = EngineArgs.max_loras, EngineArgs.max_lora_rank
        check_overrides(self.override_generation_config or {})
        read_pooler_config(self.pooler_config)
        if self.speculative_config is not None:
            self.speculative_config = complete_speculation(self.speculative_config)
        self._check_pictures()
        self._check_hosts()
        self._check_roles()
        if self.gpu_memory_utilization > 1:
            raise StartupError(f"gpu_memory_utilization must be at most 1, and is {self.gpu_memory_utilization}.")
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise StartupError("kv_cache_memory_bytes and num_gpu_blocks_override both size the pool. Pass one.")
        if self.skip_tokenizer_init and (self.tokenizer or self.chat_template):
            raise StartupError(
                "skip_tokenizer_init leaves no use for tokenizer or chat_template. Pass one or the other."
            )

    @property
    def asked_context(self) -> int | None:
        """max_model_len, if it is a length."""
        return None if self.max_model_len == AS_MUCH_AS_FITS else self.max_model_len

    @property
    def picture_limit(self) -> int:
        """The most pictures in a prompt. At 0, no vision tower is loaded."""
        return 0 if self.language_model_only else read_picture_limit(self.limit_mm_per_prompt)

    @property
    def pooling_options(self) -> dict[str, Any]:
        """The keywords of `read_pooler`."""
        pooling_type = read_pooler_config(self.pooler_config).pooling_type
        return {"runner": self.runner, "convert": self.convert, "pooling_type": pooling_type}

    @property
    def roles(self) -> list[str]:
        """By replica. Empty if all do both."""
        return [] if self.replica_roles is None else [role.strip() for role in self.replica_roles.split(",")]

    def _check_pictures(self) -> None:
        limit = read_picture_limit(self.limit_mm_per_prompt)
        for notice in idle_limits(self.limit_mm_per_prompt):
            logger.warning("%s", notice)
        if self.limit_mm_per_prompt is not None:  # So that a copy repeats no notice.
            self.limit_mm_per_prompt = {"image": limit}
        for host in self.allowed_media_domains or ():
            if not isinstance(host, str) or not re.fullmatch(
                r"[\w.-]+|\[?[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*\]?", host
            ):
                raise StartupError(f"Each of allowed_media_domains must be like example.com, and one is {brief(host)}.")
        if folder := self.allowed_local_media_path:
            self.allowed_local_media_path = os.path.realpath(os.path.expanduser(folder))
            if self.node_rank == 0 and not os.path.isdir(self.allowed_local_media_path):
                raise StartupError(f"allowed_local_media_path must be a folder, and is {brief(folder)}.")

    def _check_roles(self) -> None:
        if not self.roles:
            return
        if set(self.roles) != {PREFILL, DECODE}:
            raise StartupError(
                f"replica_roles must list {PREFILL} and {DECODE}, and nothing else. It is {brief(self.replica_roles)}."
            )
        if len(self.roles) != self.data_parallel_size:
            raise StartupError(
                f"replica_roles names {len(self.roles)} replicas, and data_parallel_size is {self.data_parallel_size}."
            )
        if self.swap_space == 0:
            raise StartupError("replica_roles hands requests over through the page store. Leave swap_space out.")

    def _check_hosts(self) -> None:
        if self.node_rank >= self.nnodes:
            raise StartupError(f"node_rank is {self.node_rank}, and must be below nnodes, which is {self.nnodes}.")
        if self.master_port > 65535:
            raise StartupError(f"master_port must be at most 65535, and is {self.master_port}.")
        is_default = (self.master_addr, self.master_port) == (EngineArgs.master_addr, EngineArgs.master_port)
        if self.nnodes == 1 and not is_default:
            raise StartupError("master_addr and master_port need nnodes above 1.")
        if self.nnodes > 1 and self.data_parallel_size > 1:
            raise StartupError("data_parallel_size and nnodes cannot both be above 1. Put groups behind a router.")
        if self.tensor_parallel_size % self.nnodes:
            raise StartupError(
                f"tensor_parallel_size counts the devices of all hosts, so it must be a multiple of nnodes, "
                f"which is {self.nnodes}. It is {self.tensor_parallel_size}."
            )
