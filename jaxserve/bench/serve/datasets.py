"""The datasets by name. A named one has vLLM's defaults."""

import random
from dataclasses import replace
from itertools import cycle

from jaxserve.bench.routes import RERANK
from jaxserve.bench.serve import recorded, synthetic
from jaxserve.bench.serve.given import Given
from jaxserve.bench.serve.setting import Setting
from jaxserve.bench.workloads import Job
from jaxserve.errors import StartupError

_SYNTHETIC = {
    "random": synthetic.vllm_random,
    "random-mm": synthetic.random_pictures,
    "random-rerank": synthetic.random_rerank,
    "prefix_repetition": synthetic.prefix_repetition,
    "agent": synthetic.agent,
}
_RECORDED = {
    "sharegpt": recorded.sharegpt,
    "custom": recorded.custom,
    "spec_bench": recorded.spec_bench,
    "speed_bench": recorded.speed_bench,
    "burstgpt": recorded.burstgpt,
    "timed_trace": recorded.timed_trace,
}
DATASETS = _SYNTHETIC | _RECORDED
FULL_LENGTH = "random", "random-mm", "timed_trace", "agent"
"""These ignore the end of text even without --ignore-eos."""
_RANDOM_FLAGS = "input_len", "output_len", "range_ratio", "prefix_len", "batch_size"


def dataset_name(given: Given) -> str | None:
    """vLLM's default dataset is named by any of its flags."""
    is_random = any(f"random_{name}" in given for name in _RANDOM_FLAGS)
    name = given.get("dataset_name", default="random" if is_random else None)
    if name in _SYNTHETIC and "dataset_path" in given:
        raise StartupError(f"The dataset {name} reads no file. Pass --dataset-name sharegpt or custom for one.")
    if name not in _RECORDED and given.get("num_prompts", default=1) < 1:
        raise StartupError("--num-prompts must be at least 1, unless --dataset-name names a kind of file.")
    return name


def make_jobs(setting: Setting) -> list[Job]:
    given, route = setting.given, setting.route
    name = dataset_name(given)
    if route.body is RERANK.body and name != "random-rerank":
        raise StartupError("--backend vllm-rerank needs --dataset-name random-rerank.")
    if name == "random-rerank" and route.generates:
        raise StartupError("--dataset-name random-rerank needs --backend vllm-rerank or openai-embeddings.")
    if name:
        jobs = DATASETS[name](setting)
    else:
        jobs = recorded.in_order(setting) if "dataset_path" in given else synthetic.short_random(setting)
    if not jobs:
        raise StartupError(f"{setting.path} holds no request.")
    if not route.takes_messages and any(job.has_messages for job in jobs):
        raise StartupError(f'{setting.path} has "messages", which need --backend openai-chat.')
    if route.takes_messages and any(job.has_ids for job in jobs):
        raise StartupError(f"{setting.path} has token ids, which need --backend openai.")
    return _with_adapters(given, jobs)


def _with_adapters(given: Given, jobs: list[Job]) -> list[Job]:
    if not (adapters := given.get("lora_modules")):
        return jobs
    if given.get("lora_assignment") != "round-robin":
        adapters = random.Random(given.get("seed", default=0)).choices(adapters, k=len(jobs))
    return [replace(job, model=adapter) for job, adapter in zip(jobs, cycle(adapters))]
