"""One OpenTelemetry span for each request, under vLLM's names. The libraries are an optional extra."""

import importlib
import os
import time
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Scope

import jaxserve
from jaxserve.api.http import request_id
from jaxserve.engine.requests.request import Request
from jaxserve.errors import StartupError, brief

_PACKAGES = {"grpc": "grpc", "http/protobuf": "http"}


def find_exporter(endpoint: str) -> tuple[Any, dict[str, Any]]:
    """The exporter's class, and its arguments."""
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or ("http/protobuf" if endpoint.endswith("/v1/traces") else "grpc")
    )
    if protocol not in _PACKAGES:
        raise StartupError(f"The OTLP protocol must be grpc or http/protobuf, and is set to {brief(protocol)}.")
    if protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise StartupError(f"For {protocol}, otlp_traces_endpoint must be an http or https URL: {brief(endpoint)}.")
    try:
        module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}.trace_exporter")
    except ImportError as error:
        problem = "otlp_traces_endpoint needs OpenTelemetry. In jaxserve's folder, run: pip install '.[otel]'"
        raise StartupError(problem) from error
    security = {"insecure": not endpoint.startswith("https://")} if protocol == "grpc" else {}
    return module.OTLPSpanExporter, {"endpoint": endpoint, **security}


class Spans:
    """A thread sends them in batches, and once more at exit, so a slow collector holds up no request."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        exporter, options = find_exporter(endpoint)
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": "jaxserve"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource)
        provider.add_span_processor(BatchSpanProcessor(exporter(**options)))
        self._tracer, self._model_name = provider.get_tracer("jaxserve", jaxserve.__version__), model_name

    def record(self, scope: Scope, request: Request) -> None:
        """Call it as the request ends. The span joins the trace that its call's `traceparent` header names."""
        from opentelemetry.trace import SpanKind, StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent = TraceContextTextMapPropagator().extract(Headers(scope=scope))
        now, wall_now = time.monotonic(), time.time_ns()
        span = self._tracer.start_span(
            "llm_request",
            parent,
            SpanKind.SERVER,
            self._attributes(request, now) | {"http.route": scope["path"]},
            start_time=wall_now - int(1e9 * (now - request.arrived_at)),
        )
        if request.error:
            span.set_status(StatusCode.ERROR, str(request.error))
        span.end(wall_now)

    def _attributes(self, request: Request, now: float) -> dict[str, Any]:
        def since_arrival(moment: float | None) -> float | None:
            return moment and moment - request.arrived_at

        values = {
            "request.id": request_id.current(),
            "request.n": len(request.choices),
            "request.max_tokens": request.sampling.max_tokens,
            "request.temperature": request.params.temperature,
            "request.top_p": request.params.top_p,
            "response.model": self._model_name,
            "response.finish_reasons": [choice.finish_reason or "abort" for choice in request.choices],
            "usage.prompt_tokens": len(request.prompt_token_ids),
            "usage.cached_tokens": request.num_cached_tokens,
            "usage.completion_tokens": request.progress,
            "latency.time_in_queue": since_arrival(request.first_turn_at),
            "latency.time_to_first_token": since_arrival(request.first_token_at),
            "latency.e2e": since_arrival(now),
        }
        return {f"gen_ai.{name}": value for name, value in values.items() if value is not None}
