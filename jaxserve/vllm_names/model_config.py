"""What an engine serves, under the names of vLLM's ModelConfig."""

from functools import cached_property
from typing import Any

from jaxserve.engine.front import Front


class ModelConfig:
    """A report. Setting an attribute changes nothing in the engine."""

    def __init__(self, front: Front) -> None:
        args, files = front.args, front.replicas.recipe.files
        assert files
        self._info = front.info
        self._config = files.read_config(args.hf_overrides)
        self._sampling_defaults = front.admission.sampling_defaults
        self.model = self.served_model_name = args.model
        self.tokenizer = args.tokenizer or args.model
        self.revision = args.revision
        self.architectures: list[str] = self._config.get("architectures") or []
        self.runner_type = "generate" if "generate" in front.admission.pooling.tasks else "pooling"
        self.max_model_len = front.info.max_model_len
        self.dtype = front.info.dtype
        """Its name, such as `bfloat16`."""
        self.quantization = args.quantization or (self._config.get("quantization_config") or {}).get("quant_method")
        self.seed = args.seed
        self.max_logprobs = front.admission.max_logprobs
        self.logprobs_mode = args.logprobs_mode
        self.skip_tokenizer_init = args.skip_tokenizer_init

    @cached_property
    def hf_config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.for_model(**self._config)

    @property
    def hf_text_config(self) -> Any:
        return self.hf_config.get_text_config()

    def get_vocab_size(self) -> int:
        return self._info.vocab_size

    def get_hidden_size(self) -> int:
        return self.hf_text_config.hidden_size

    def get_diff_sampling_param(self) -> dict[str, Any]:
        return dict(self._sampling_defaults)
