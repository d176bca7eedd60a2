"""The HTTP server's options."""

from dataclasses import dataclass
from typing import Literal

from jaxserve.config.options import check_options, option
from jaxserve.errors import StartupError, brief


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
        check_options(self)
        if faulty := [entry for entry in self.lora_modules or () if not all(entry.partition("="))]:
            raise StartupError(f"Each of lora_modules must be NAME=PATH, and one is {brief(faulty[0])}.")
        if self.port > 65535:
            raise StartupError(f"port must be at most 65535, and is {self.port}.")
        if self.api_key is not None and not (self.api_key and all(self.api_key)):
            raise StartupError("api_key is empty. Pass a key, or leave the option out to serve without one.")
