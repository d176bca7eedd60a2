"""The engine's counters in Prometheus's format. Those that vLLM has keep its names, for dashboards and routers."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxserve.engine.front import Front
from jaxserve.engine.recovery.supervisor import Supervisor
from jaxserve.engine.stats import Histogram

if TYPE_CHECKING:  # The benchmarks read an engine's metrics on machines that have no web framework.
    from jaxserve.api.service import Service

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
"""This version of the format keeps the colons in the names."""

# Each metric's name, its field of Stats, and its description.
_COUNTERS = (
    ("vllm:prefix_cache_queries", "prefix_cache_queries", "Prompt tokens looked up in the prefix cache."),
    ("vllm:prefix_cache_hits", "prefix_cache_hits", "Prompt tokens found there."),
    ("vllm:mm_cache_queries", "pictures", "Pictures in the requests that were answered."),
    ("vllm:mm_cache_hits", "pictures_reused", "Those of them that were not encoded again."),
    ("jaxserve:pictures_encoded", "pictures_encoded", "Pictures that the vision tower encoded."),
    ("vllm:num_preemptions", "preemptions", "Times that a sequence gave up its pages."),
    ("vllm:prompt_tokens", "prompt_tokens", "Tokens of the prompts that were started."),
    ("vllm:prompt_tokens_cached", "cached_prompt_tokens", "Those of them that a cache had."),
    ("vllm:generation_tokens", "generation_tokens", "Tokens generated."),
    ("vllm:spec_decode_num_drafts", "drafts", "Times that a sequence's step had draft tokens."),
    ("vllm:spec_decode_num_draft_tokens", "draft_tokens", "Tokens drafted."),
    ("vllm:spec_decode_num_accepted_tokens", "accepted_tokens", "Drafted tokens that were kept."),
    ("jaxserve:compiles_while_serving", "compiles_while_serving", "Compilations since start-up; always 0."),
    ("jaxserve:replayed_tokens", "replayed_tokens", "Tokens submitted again after a fault."),
    ("jaxserve:recomputed_tokens", "recomputed_tokens", "Those of them that no cache had."),
    ("jaxserve:handed_over_requests", "handed_over_requests", "Prompts that a prefill replica passed on."),
    ("jaxserve:blamed_requests", "blamed_requests", "Requests shown to bring the core down."),
    ("jaxserve:failed_requests", "failed_requests", "Requests that ended in an error."),
    ("jaxserve:moved_requests", "moved_requests", "Times that a request went to another replica."),
    ("jaxserve:device_idle_seconds", "device_idle_seconds", "Time that the device waited for the host."),
)
_HISTOGRAMS = (
    ("vllm:time_to_first_token_seconds", "time_to_first_token", "Arrival to first token."),
    ("vllm:inter_token_latency_seconds", "inter_token_latency", "One token to the next."),
    ("vllm:request_time_per_output_token_seconds", "time_per_output_token", "A sequence's mean of that."),
    ("vllm:e2e_request_latency_seconds", "request_latency", "Arrival to end."),
    ("vllm:request_queue_time_seconds", "queue_time", "Arrival to first turn."),
    ("vllm:request_prefill_time_seconds", "prefill_time", "First turn to first token."),
    ("vllm:request_decode_time_seconds", "decode_time", "First token to last token."),
    ("vllm:request_inference_time_seconds", "inference_time", "First turn to end."),
    ("vllm:request_params_n", "num_choices", "A request's choices."),
    ("vllm:iteration_tokens_total", "step_tokens", "A step's tokens, less padding."),
    ("jaxserve:recovery_seconds", "recovery_time", "A fault being noticed to its replica taking requests again."),
)
_LENGTH_HISTOGRAMS = (
    ("vllm:request_prompt_tokens", "prompt_length", "A request's prompt."),
    ("vllm:request_prefill_kv_computed_tokens", "uncached_prompt_length", "The part of it that no cache had."),
    ("vllm:request_generation_tokens", "output_length", "A sequence's output."),
    ("vllm:request_max_num_generation_tokens", "longest_output", "The longest output among a request's choices."),
    ("vllm:request_params_max_tokens", "max_tokens", "A request's limit on its output."),
)


def build_registry(front: Front, model_name: str, service: "Service | None" = None) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_EngineCollector(front, model_name, service))
    ProcessCollector(registry=registry)
    return registry


class _EngineCollector(Collector):
    def __init__(self, front: Front, model_name: str, service: "Service | None") -> None:
        self._front = front
        self._model_name = model_name
        self._service = service
        self._labels = {"model_name": model_name, "engine": "0"}  # To vLLM's dashboards, all replicas are one engine.

    def collect(self) -> Iterator[Metric]:
        yield from self._load()
        yield from self._settings()
        yield from self._by_replica()
        yield from self._counters()
        for name, field, description in _HISTOGRAMS:
            yield self._histogram(name, description, getattr(self._front.replicas.stats, field))
        for name, field, description in _LENGTH_HISTOGRAMS:
            histogram = getattr(self._front.replicas.stats, field)
            yield self._histogram(name, description, histogram, up_to=self._front.info.max_model_len)

    def _load(self) -> Iterator[Metric]:
        front = self._front
        running, waiting = front.load
        deferred = min(waiting, sum(each.load[1] for each in front.replicas.supervisors if not each.is_open))
        if self._service:
            waiting += self._service.num_held_back
            memory = self._service.budget.memory
            yield self._gauge("jaxserve:request_memory_bytes", "What the calls in progress have paid.", memory.used)
            yield self._gauge("jaxserve:request_memory_limit_bytes", "What they may pay in all.", memory.total)
            yield self._gauge("jaxserve:served_adapters", "Adapters that may be named.", len(self._service.adapters))
        yield self._gauge("vllm:num_requests_running", "Sequences that hold a slot.", running)
        yield self._gauge("vllm:num_requests_waiting", "Sequences that wait for one.", waiting)
        yield self._by_label(
            GaugeMetricFamily,
            "vllm:num_requests_waiting_by_reason",
            "The same. Those that are deferred wait for their replica to come back.",
            "reason",
            {"capacity": waiting - deferred, "deferred": deferred},
        )
        yield self._gauge("vllm:kv_cache_usage_perc", "Share of the pool in use, 0 to 1.", front.pool_usage)
        yield self._gauge("jaxserve:page_store_bytes", "The memory that it has taken.", front.replicas.page_store_bytes)
        yield self._gauge("jaxserve:weight_store_bytes", "0 if none are kept.", front.replicas.weight_store_bytes)
        is_asleep = front.supervisor.is_asleep
        states = {"awake": not is_asleep, "discard_all": is_asleep}
        yield self._by_label(GaugeMetricFamily, "vllm:engine_sleep_state", "1 for its state.", "sleep_state", states)

    def _settings(self) -> Iterator[Metric]:
        args, info = self._front.args, self._front.info
        yield self._gauge(
            "vllm:cache_config_info",
            "The pool's settings.",
            1,
            block_size=info.page_size,
            num_gpu_blocks=info.num_pages * args.data_parallel_size,
            cache_dtype=info.dtype if args.kv_cache_dtype == "auto" else "fp8",
            enable_prefix_caching=args.enable_prefix_caching,
            gpu_memory_utilization=args.gpu_memory_utilization,
        )
        adapters: dict[str, Any] = {"max_lora": args.max_loras * args.enable_lora}
        in_use = (supervisor.journal.adapters_in_use() for supervisor in self._front.replicas.supervisors)
        for state, *names in zip(("running", "waiting"), *in_use, strict=True):
            adapters[f"{state}_lora_adapters"] = ",".join(sorted(set().union(*names)))
        yield self._gauge("vllm:lora_requests_info", "Adapters in use.", 1, **adapters)
        about = {name: getattr(info, name) for name in info.__struct_fields__ if name != "identity"}
        about["replicas"] = args.data_parallel_size
        yield self._gauge("jaxserve:core_info", "The device, the kernel and the sizes in force.", 1, **about)

    def _by_replica(self) -> Iterator[Metric]:
        def each(kind: Any, name: str, description: str, read: Callable[[Supervisor], float]) -> Metric:
            family = kind(f"jaxserve:{name}", description, labels=["model_name", "replica"])
            for supervisor in self._front.replicas.supervisors:
                family.add_metric([self._model_name, str(supervisor.number)], read(supervisor))
            return family

        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        pages = self._front.info.num_pages
        yield each(gauge, "core_pid", "The core's process id, or 0.", lambda s: getattr(s.launcher.core, "pid", 0))
        yield each(gauge, "replica_up", "1 while it takes requests.", lambda s: s.is_open)
        yield each(gauge, "replica_recovering_seconds", "Its recovery so far, or 0.", lambda s: s.seconds_in_recovery)
        yield each(gauge, "replica_running", "Sequences that hold a slot.", lambda s: s.load[0])
        yield each(gauge, "replica_waiting", "Sequences that wait for one.", lambda s: s.load[1])
        yield each(gauge, "replica_pool_usage", "Share in use, 0 to 1.", lambda s: s.own_stats.pages_in_use / pages)
        yield each(counter, "replica_requests", "Requests that it was given.", lambda s: s.own_stats.requests)
        yield each(counter, "replica_restarts", "Resets and replacements of its core.", lambda s: s.own_stats.restarts)

    def _counters(self) -> Iterator[Metric]:
        stats = self._front.replicas.stats
        for name, field, description in _COUNTERS:
            counter = CounterMetricFamily(name, description, labels=[*self._labels])
            counter.add_metric([*self._labels.values()], getattr(stats, field))
            yield counter

        cached = stats.cached_prompt_tokens
        sources = {"local_compute": stats.uncached_prompt_tokens, "local_cache_hit": cached, "external_kv_transfer": 0}
        by_label: list[tuple[str, str, str, Mapping[Any, int]]] = [
            ("vllm:request_success", "Sequences that ended.", "finished_reason", stats.finished),
            ("vllm:prompt_tokens_by_source", "Prompt tokens, computed or cached.", "source", sources),
            ("vllm:prompt_tokens_cached_by_source", "On the device or on the host.", "source", {"local": cached}),
            ("vllm:spec_decode_num_accepted_tokens_per_pos", "Drafts kept.", "position", stats.accepted_by_position),
            ("jaxserve:core_restarts", "Times that the core was reset or replaced.", "cause", stats.restarts),
            ("jaxserve:steps", "Steps run.", "bucket", stats.steps),
            ("jaxserve:computed_tokens", "Tokens computed, less padding.", "bucket", stats.computed_tokens),
        ]
        for row in by_label:
            yield self._by_label(CounterMetricFamily, *row)

    def _gauge(self, name: str, description: str, value: float, **more_labels: Any) -> Metric:
        labels = self._labels | more_labels
        gauge = GaugeMetricFamily(name, description, labels=[*labels])
        gauge.add_metric([*map(str, labels.values())], value)
        return gauge

    def _by_label(self, kind: Any, name: str, description: str, label: str, values: Mapping[Any, int]) -> Metric:
        family = kind(name, description, labels=[*self._labels, label])
        for key, value in sorted(dict(values).items()):
            family.add_metric([*self._labels.values(), str(key)], value)
        return family

    def _histogram(self, name: str, description: str, histogram: Histogram, up_to: float = math.inf) -> Metric:
        *within, count = accumulate(histogram.counts.copy())
        buckets = [(str(float(bound)), n) for bound, n in zip(histogram.bounds, within, strict=True) if bound <= up_to]
        family = HistogramMetricFamily(name, description, labels=[*self._labels])
        family.add_metric([*self._labels.values()], [*buckets, ("+Inf", count)], histogram.total)
        return family
