"""The engine's counters in Prometheus's format. Those that vLLM has keep its names, for dashboards and routers."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxserve.engine.front import Front
from jaxserve.engine.stats import Histogram

if TYPE_CHECKING:  # The benchmarks read an engine's metrics on machines that have no web framework.
    from jaxserve.api.service import Service


def build_registry(front: Front, model_name: str, service: "Service | None" = None) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_EngineCollector(front, model_name, service))
    ProcessCollector(registry=registry)
    return registry


class _EngineCollector(Collector):
    def __init__(self, front: Front, model_name: str, service: "Service | None") -> None:
        self._front, self._model_name, self._service = front, model_name, service

    def collect(self) -> Iterator[Metric]:
        front, stats, info = self._front, self._front.replicas.stats, self._front.info
        running, waiting = front.load
        if self._service:
            waiting += self._service.num_held_back
            memory = self._service.budget.memory
            yield self._gauge("jaxserve:request_memory_bytes", "What the calls in progress have paid.", memory.used)
            yield self._gauge("jaxserve:request_memory_limit_bytes", "What they may pay in all.", memory.total)
        yield self._gauge("vllm:num_requests_running", "Sequences that hold a slot.", running)
        yield self._gauge("vllm:num_requests_waiting", "Sequences that wait for one.", waiting)
        yield self._gauge("vllm:kv_cache_usage_perc", "Share of the pool in use, 0 to 1.", front.pool_usage)
        yield self._gauge("jaxserve:page_store_bytes", "The memory that it has taken.", front.replicas.page_store_bytes)
        yield self._gauge("jaxserve:weight_store_bytes", "0 if none are kept.", front.replicas.weight_store_bytes)
        yield self._gauge(
            "vllm:cache_config_info",
            "The pool's settings.",
            1,
            block_size=info.page_size,
            num_gpu_blocks=info.num_pages * front.args.data_parallel_size,
            cache_dtype=info.dtype if front.args.kv_cache_dtype == "auto" else "fp8",
            enable_prefix_caching=front.args.enable_prefix_caching,
            gpu_memory_utilization=front.args.gpu_memory_utilization,
        )
        adapters: dict[str, Any] = {"max_lora": front.args.max_loras * front.args.enable_lora}
        in_use = (supervisor.journal.adapters_in_use() for supervisor in front.replicas.supervisors)
        for state, *names in zip(("running", "waiting"), *in_use, strict=True):
            adapters[f"{state}_lora_adapters"] = ",".join(sorted(set().union(*names)))
        yield self._gauge("vllm:lora_requests_info", "Adapters in use.", 1, **adapters)
        about = {name: getattr(info, name) for name in info.__struct_fields__ if name != "identity"}
        about["replicas"] = len(stats.replicas)
        yield self._gauge("jaxserve:core_info", "The device, the kernel and the sizes in force.", 1, **about)
        yield from self._by_replica()

        for name, description, value in (
            ("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", stats.prefix_cache_queries),
            ("vllm:prefix_cache_hits", "Prompt tokens found there.", stats.prefix_cache_hits),
            ("vllm:num_preemptions", "Times that a sequence gave up its pages.", stats.preemptions),
            ("vllm:prompt_tokens", "Tokens of the prompts that were started.", stats.prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated.", stats.generation_tokens),
            ("vllm:spec_decode_num_drafts", "Times that a sequence's step had draft tokens.", stats.drafts),
            ("vllm:spec_decode_num_draft_tokens", "Tokens drafted.", stats.draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were kept.", stats.accepted_tokens),
            ("jaxserve:compiles_while_serving", "Compilations since start-up; always 0.", stats.compiles_while_serving),
            ("jaxserve:replayed_tokens", "Tokens submitted again after a fault.", stats.replayed_tokens),
            ("jaxserve:recomputed_tokens", "Those of them that no cache had.", stats.recomputed_tokens),
            ("jaxserve:handed_over_requests", "Prompts that a prefill replica passed on.", stats.handed_over_requests),
            ("jaxserve:blamed_requests", "Requests shown to bring the core down.", stats.blamed_requests),
            ("jaxserve:failed_requests", "Requests that ended in an error.", stats.failed_requests),
            ("jaxserve:moved_requests", "Times that a request went to another replica.", stats.moved_requests),
            ("jaxserve:device_idle_seconds", "Time that the device waited for the host.", stats.device_idle_seconds),
        ):
            counter = CounterMetricFamily(name, description, labels=["model_name"])
            counter.add_metric([self._model_name], value)
            yield counter
        yield self._counters("vllm:request_success", "Sequences that ended.", "finished_reason", stats.finished)
        yield self._counters(
            "jaxserve:core_restarts", "Times that the core was reset or replaced.", "cause", stats.restarts
        )
        yield self._counters("jaxserve:steps", "Steps run.", "bucket", stats.steps)
        yield self._counters(
            "jaxserve:computed_tokens", "Tokens computed, less padding.", "bucket", stats.computed_tokens
        )

        yield self._histogram("vllm:time_to_first_token_seconds", "Arrival to first token.", stats.time_to_first_token)
        yield self._histogram("vllm:inter_token_latency_seconds", "One token to the next.", stats.inter_token_latency)
        yield self._histogram("vllm:e2e_request_latency_seconds", "Arrival to end.", stats.request_latency)
        yield self._histogram("vllm:request_queue_time_seconds", "Arrival to first turn.", stats.queue_time)

    def _by_replica(self) -> Iterator[Metric]:
        gauge, counter, num_pages = GaugeMetricFamily, CounterMetricFamily, self._front.info.num_pages
        for kind, name, description, read in (
            (
                gauge,
                "core_pid",
                "The core's process id; 0 between cores.",
                lambda s: getattr(s.launcher.core, "pid", 0),
            ),
            (gauge, "replica_up", "1 while it takes requests.", lambda s: s.is_open),
            (gauge, "replica_running", "Sequences that hold a slot.", lambda s: s.load[0]),
            (gauge, "replica_waiting", "Sequences that wait for one.", lambda s: s.load[1]),
            (gauge, "replica_pool_usage", "Share in use, 0 to 1.", lambda s: s.own_stats.pages_in_use / num_pages),
            (counter, "replica_requests", "Requests that it was given.", lambda s: s.own_stats.requests),
            (counter, "replica_restarts", "Times that its core was reset or replaced.", lambda s: s.own_stats.restarts),
        ):
            family = kind(f"jaxserve:{name}", description, labels=["model_name", "replica"])
            for supervisor in self._front.replicas.supervisors:
                family.add_metric([self._model_name, str(supervisor.number)], read(supervisor))
            yield family

    def _gauge(self, name: str, description: str, value: float, **labels: Any) -> Metric:
        gauge = GaugeMetricFamily(name, description, labels=["model_name", *labels])
        gauge.add_metric([self._model_name, *map(str, labels.values())], value)
        return gauge

    def _counters(self, name: str, description: str, label: str, counts: Mapping[Any, int]) -> Metric:
        counter = CounterMetricFamily(name, description, labels=["model_name", label])
        for key, value in sorted(dict(counts).items()):
            counter.add_metric([self._model_name, str(key)], value)
        return counter

    def _histogram(self, name: str, description: str, histogram: Histogram) -> Metric:
        family = HistogramMetricFamily(name, description, labels=["model_name"])
        bounds = [*(str(float(bound)) for bound in histogram.BOUNDS), "+Inf"]
        family.add_metric(
            [self._model_name], list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total
        )
        return family
