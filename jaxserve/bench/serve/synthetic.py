"""Datasets that are made up."""

import base64
import io
import math
import random
from dataclasses import replace
from itertools import batched

from jaxserve.bench.routes import CHAT, EMBEDDINGS
from jaxserve.bench.serve.setting import Setting
from jaxserve.bench.words import as_words
from jaxserve.bench.workloads import USUAL_LENGTH, Job, agent_jobs, ordinary_ids, random_jobs
from jaxserve.errors import StartupError

_PICTURE_SIZES = {(256, 256, 1): 0.5, (720, 1280, 1): 0.5}


def for_route(setting: Setting, jobs: list[Job]) -> list[Job]:
    """Only completions take token ids."""
    return jobs if setting.route.takes_ids else [job.in_words() for job in jobs]


def _range_ratios(setting: Setting) -> tuple[float, float]:
    ratios = setting.given.get("range_ratio", "random_range_ratio", default=0)
    return ratios if isinstance(ratios, tuple) else (ratios, ratios)


def _random_ids(setting: Setting, count: int, usual_input_len: int) -> list[Job]:
    given = setting.given
    input_ratio, output_ratio = _range_ratios(setting)
    return random_jobs(
        count,
        given.get("input_len", "random_input_len", default=usual_input_len),
        given.get("output_len", "random_output_len", default=USUAL_LENGTH),
        range_ratio=input_ratio,
        output_range_ratio=output_ratio,
        prefix_len=given.get("prefix_len", "random_prefix_len", default=0),
        vocab_size=setting.vocab_size,
        seed=setting.seed,
    )


def short_random(setting: Setting) -> list[Job]:
    return for_route(setting, _random_ids(setting, setting.given.get("num_prompts", default=32), USUAL_LENGTH))


def vllm_random(setting: Setting) -> list[Job]:
    jobs = for_route(setting, _random_ids(setting, setting.count, 1024))
    if setting.route.body is EMBEDDINGS.body and (size := setting.given.get("random_batch_size", default=1)) > 1:
        return [Job([job.prompt for job in batch], 1) for batch in batched(jobs, size)]
    return jobs


def random_rerank(setting: Setting) -> list[Job]:
    """One query for all the documents. For a reranker, each pair has the input's length."""
    given = setting.given
    length = given.get("input_len", "random_input_len", default=1024)
    ratio, _ = _range_ratios(setting)
    each = length if given.get("no_reranker") else max(length // 2 - 1, 1)
    jobs = random_jobs(setting.count + 1, each, 1, range_ratio=ratio, seed=setting.seed)
    query, *documents = (job.in_words().prompt for job in jobs)
    return [Job([query, *batch], 1) for batch in batched(documents, given.get("random_batch_size", default=1))]


def random_pictures(setting: Setting) -> list[Job]:
    given = setting.given
    if setting.route.body is not CHAT.body:
        raise StartupError("--dataset-name random-mm needs --backend openai-chat.")
    limits = given.get("random_mm_limit_mm_per_prompt", default={})
    buckets = given.get("random_mm_bucket_config", default=_PICTURE_SIZES)
    sizes = {(height, width): share for (height, width, frames), share in buckets.items() if frames == 1 and share}
    has_video = any(frames > 1 and share for (_, _, frames), share in buckets.items())
    if not sizes or (has_video and limits.get("video") != 0):
        raise StartupError("No video is sent. Give --random-mm-bucket-config only sizes with one frame.")
    usual = given.get("random_mm_base_items_per_request", default=1)
    ratio = given.get("random_mm_num_mm_items_range_ratio", default=0)
    counts, pixels, jobs = random.Random(0), random.Random(setting.seed), []
    for job in vllm_random(setting):
        count = counts.randint(math.floor(usual * (1 - ratio)), math.ceil(usual * (1 + ratio)))
        chosen = counts.choices(list(sizes), list(sizes.values()), k=min(count, limits.get("image", count)))
        pictures = [{"type": "image_url", "image_url": {"url": _noise(*size, pixels)}} for size in chosen]
        content = [{"type": "text", "text": job.prompt}, *pictures]
        jobs.append(replace(job, prompt=[{"role": "user", "content": content}]))
    return jobs


def _noise(height: int, width: int, pixels: random.Random) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes("RGB", (width, height), pixels.randbytes(3 * height * width)).save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def prefix_repetition(setting: Setting) -> list[Job]:
    given, tokens, ids = setting.given, random.Random(setting.seed), ordinary_ids(setting.vocab_size)
    prefix_len = given.get("prefix_repetition_prefix_len", default=256)
    suffix_len = given.get("prefix_repetition_suffix_len", default=256)
    output_len = given.get("output_len", "prefix_repetition_output_len", default=128)
    num_prefixes = given.get("prefix_repetition_num_prefixes", default=10)
    if num_prefixes > setting.count:
        raise StartupError(f"{setting.count} prompts cannot have {num_prefixes} prefixes. Raise --num-prompts.")
    jobs = []
    for _ in range(num_prefixes):
        prefix = tokens.choices(ids, k=prefix_len)
        suffixes = (tokens.choices(ids, k=suffix_len) for _ in range(setting.count // num_prefixes))
        jobs += [Job(prefix + suffix, output_len) for suffix in suffixes]
    return for_route(setting, setting.shuffled(jobs))


def agent(setting: Setting) -> list[Job]:
    given = setting.given
    if not setting.route.generates:
        raise StartupError("--dataset-name agent needs a backend that generates, such as openai-chat.")
    return agent_jobs(
        given.get("num_prompts", default=128),
        turns=given.get("agent_turns", default=8),
        prefix_len=given.get("prefix_len", default=4096),
        turn_len=given.get("input_len", default=64),
        output_len=given.get("output_len", default=32),
        as_chat=setting.route.takes_messages,
        seed=setting.seed,
    )


def unlike(job: Job) -> Job:
    """A request of the same size for warming up, which leaves nothing in a prefix cache that `job` could use."""
    mark = as_words(random.choices(range(1000), k=4))
    if isinstance(job.prompt, str):
        return Job(mark + job.prompt[len(mark) :], job.output_tokens)
    first, *rest = job.prompt
    if job.has_ids:
        first = first - 1 if first else 1
    elif not job.has_messages:
        return Job([mark + text[len(mark) :] for text in job.prompt], job.output_tokens)
    elif isinstance(first.get("content"), list):
        first = first | {"content": [{"type": "text", "text": mark}, *first["content"]]}
    else:
        first = first | {"content": f"{mark}{first.get('content') or ''}"}
    return Job([first, *rest], job.output_tokens)
