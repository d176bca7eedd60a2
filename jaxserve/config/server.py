"""The HTTP server's options."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from jaxserve.config.options import check_options, option
from jaxserve.errors import StartupError, brief

_CORS_ENTRIES = {
    "allowed_origins": (r"null|[a-z][\w+.-]*://[\w.:\[\]-]+", "https://example.com"),
    "allowed_methods": ("[A-Z]+", "POST"),
    "allowed_headers": (r"[\w.-]+", "Authorization"),
}


@dataclass
class ServerArgs:
    """Options of the HTTP server alone."""

    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 opens it to the network.", group="Server")
    port: int = option(8000, "The port to listen on. 0 picks a free one.", group="Server", at_least=0)
    metrics_port: int | None = option(
        None, "Also serve /metrics, and nothing else, on this port, without a key.", group="Server", at_least=0
    )
    metrics_host: str | None = option(
        None, "That port's address. Default: 127.0.0.1, whatever --host is.", group="Server"
    )
    served_model_name: list[str] | None = option(None, "The model's names in the API. Default: MODEL.", group="Server")
    api_key: list[str] | None = option(
        None, "Require one of these keys. Default: $JAXSERVE_API_KEY or $VLLM_API_KEY.", group="Server"
    )
    max_queued_requests: int = option(
        4096, "Answer 429 rather than let more sequences than this wait for their turn.", group="Server", at_least=0
    )
    request_memory: float | None = option(
        None,
        "GiB for the bodies, prompts and outputs of all calls together. Default: by the context, and at least 0.25.",
        group="Server",
        at_least=0.01,
    )
    shutdown_timeout: float = option(
        30.0, "Seconds that requests get to finish on SIGTERM.", group="Server", at_least=0
    )
    enable_tokenizer_info_endpoint: bool = option(
        False, "Serve /tokenizer_info, which shows the chat template and special tokens.", group="Server"
    )

    enable_request_id_headers: bool = option(True, "Send X-Request-Id with every reply.", group="Logs and spans")
    log_format: Literal["text", "json"] | None = option(
        None, "json writes an object a line. Default: $JAXSERVE_LOG_FORMAT, or text.", group="Logs and spans"
    )
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = option(
        "info",
        "For the HTTP log: info has a line for each call, debug adds probes and scrapes, and warning has neither.",
        group="Logs and spans",
    )
    disable_uvicorn_access_log: bool = option(False, "Write no line for each call.", group="Logs and spans")
    disable_access_log_for_endpoints: str | None = option(
        None, "Write none for these paths, such as /tokenize,/v1/models.", group="Logs and spans"
    )
    enable_log_requests: bool = option(
        False, "Log each request's sampling parameters as it starts. A prompt is never logged.", group="Logs and spans"
    )
    enable_log_outputs: bool = option(
        False, "Log the text of each output as it ends. It needs --enable-log-requests.", group="Logs and spans"
    )
    max_log_len: int | None = option(
        None, "Log only this many characters of an output. Default: all.", group="Logs and spans", at_least=0
    )
    otlp_traces_endpoint: str | None = option(
        None, "Send an OpenTelemetry span for each request to this collector.", group="Logs and spans"
    )

    allowed_origins: list[str] | None = option(
        None, "The sites whose pages may call the server, or *. Default: none.", group="CORS and TLS"
    )
    allowed_methods: list[str] | None = option(None, "The methods that they may use. Default: *.", group="CORS and TLS")
    allowed_headers: list[str] | None = option(None, "The headers that they may set. Default: *.", group="CORS and TLS")
    allow_credentials: bool = option(False, "Let them send cookies and client certificates.", group="CORS and TLS")
    ssl_certfile: str | None = option(None, "Serve HTTPS, with the certificate in this PEM file.", group="CORS and TLS")
    ssl_keyfile: str | None = option(None, "Its key, if that is in a file of its own.", group="CORS and TLS")
    ssl_ca_certs: str | None = option(None, "The authorities that sign clients' certificates.", group="CORS and TLS")
    ssl_cert_reqs: Literal[0, 1, 2] = option(
        0, "A client's certificate is 0 not asked for, 1 optional or 2 required.", group="CORS and TLS"
    )
    ssl_ciphers: str | None = option(None, "The ciphers for TLS 1.2, as an OpenSSL list.", group="CORS and TLS")
    enable_ssl_refresh: bool = option(False, "Read the PEM files again whenever they change.", group="CORS and TLS")

    enable_weight_reloading: bool = option(
        False, "Let clients switch the model's weights to a checkpoint on the server's disk.", group="Server"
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
            "glm45",
            "glm47",
            "gemma4",
            "deepseek_v3",
            "deepseek_v31",
            "kimi_k2",
            "minimax_m2",
            "granite",
            "granite4",
            "olmo3",
            "nemotron_json",
            "openai",
            "json",
        ]
        | None
    ) = option(
        None, "The format of the model's tool calls. Default: found from the checkpoint.", group="Tools and reasoning"
    )
    reasoning_parser: (
        Literal[
            "qwen3",
            "deepseek_r1",
            "deepseek_v3",
            "glm45",
            "glm47",
            "kimi_k2",
            "minimax_m2",
            "minimax_m2_append_think",
            "nemotron_v3",
            "olmo3",
            "gemma4",
            "granite",
            "mistral",
            "openai_gptoss",
            "none",
        ]
        | None
    ) = option(
        None, "The format of the model's reasoning. Default: found from the checkpoint.", group="Tools and reasoning"
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "Variables for the chat template, which a request's own override.", group="Tools and reasoning"
    )

    def __post_init__(self) -> None:
        check_options(self)
        self._check_ports()
        self._check_logs()
        self._check_cors()
        self._check_tls()
        if taken := {"messages", "tools", "add_generation_prompt"} & set(self.default_chat_template_kwargs or ()):
            raise StartupError(f"default_chat_template_kwargs cannot set {min(taken)}.")
        if faulty := [entry for entry in self.lora_modules or () if not all(entry.partition("="))]:
            raise StartupError(f"Each of lora_modules must be NAME=PATH, and one is {brief(faulty[0])}.")
        if self.api_key is not None and not (self.api_key and all(self.api_key)):
            raise StartupError("api_key is empty. Pass a key, or leave the option out to serve without one.")

    @property
    def unlogged_paths(self) -> set[str]:
        return {path.strip() for path in (self.disable_access_log_for_endpoints or "").split(",")} - {""}

    def _check_ports(self) -> None:
        for name, port in ("port", self.port), ("metrics_port", self.metrics_port):
            if port and port > 65535:
                raise StartupError(f"{name} must be at most 65535, and is {port}.")
        if self.metrics_port and self.metrics_port == self.port:
            raise StartupError(f"metrics_port must differ from port, and both are {self.port}.")
        if self.metrics_host is not None and self.metrics_port is None:
            raise StartupError("metrics_host needs metrics_port.")

    def _check_logs(self) -> None:
        if self.enable_log_outputs and not self.enable_log_requests:
            raise StartupError("enable_log_outputs needs enable_log_requests.")
        for path in self.unlogged_paths:
            if not path.startswith("/"):
                raise StartupError(f"disable_access_log_for_endpoints takes paths such as /health, not {brief(path)}.")

    def _check_cors(self) -> None:
        if self.allowed_origins is None and (self.allowed_methods or self.allowed_headers or self.allow_credentials):
            raise StartupError("The CORS options need allowed_origins: the sites that may call the server, or '*'.")
        for name, (pattern, example) in _CORS_ENTRIES.items():
            for entry in getattr(self, name) or ():
                if entry != "*" and not re.fullmatch(pattern, str(entry), re.ASCII):
                    raise StartupError(f"Each of {name} must be * or like {example}, and one is {brief(entry)}.")

    def _check_tls(self) -> None:
        if not self.ssl_certfile and (
            self.ssl_certfile == "" or self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers
        ):
            raise StartupError("The TLS options need ssl_certfile, the server's certificate.")
        if self.enable_ssl_refresh and not self.ssl_certfile:
            raise StartupError("enable_ssl_refresh needs ssl_certfile, the server's certificate.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise StartupError("ssl_cert_reqs needs ssl_ca_certs, to check clients' certificates against.")
