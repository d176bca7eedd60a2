"""Batch inference over a Ray Data dataset, with one engine in each actor. It needs the extra `ray`."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from secrets import token_hex
from typing import Any

from jaxserve.config import EngineArgs
from jaxserve.engine.llm import LLM
from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.files.adapter_files import LoRARequest
from jaxserve.outputs import Logprob, RequestOutput
from jaxserve.sampling_params import SamplingParams, integer

try:
    import pyarrow as pa
    import ray
    from ray._private.services import get_ray_address_from_environment
    from ray.data import ActorPoolStrategy, Dataset
except ImportError as error:
    raise ImportError('jaxserve.ray needs Ray Data. In a checkout: pip install ".[ray]"') from error

__all__ = ["generate", "init"]

_LOGPROBS = pa.list_(pa.list_(pa.struct({"token_id": pa.int64(), "logprob": pa.float64()})))
# Every batch gets these types, even one in which a column is all nulls, so that the batches' files agree.
_RESULTS = pa.schema(
    {
        "choice_index": pa.int64(),
        "generated_text": pa.string(),
        "generated_tokens": pa.list_(pa.int64()),
        "num_input_tokens": pa.int64(),
        "finish_reason": pa.string(),
        "logprobs": _LOGPROBS,
        "prompt_logprobs": _LOGPROBS,
        "error": pa.string(),
    }
)
_PARAM_NAMES = frozenset(field.name for field in fields(SamplingParams))


def init(**options: Any) -> None:
    """`ray.init`, unless that has been called, but a cluster that it starts makes no request to the outside.

    Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs, unless it finds a cluster's
    config in its home folder. Call this before making a dataset, which would otherwise start Ray.
    """
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    address: Any = options.get("address")
    if get_ray_address_from_environment(address, options.get("_temp_dir")) not in (None, "local"):
        ray.init(**options)
        return
    true_home, home = Path.home(), Path(tempfile.mkdtemp(prefix="jaxserve-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():  # Ray would keep one in the other home.
        stored = true_home / ".ray/auth_token"
        os.environ.update({"RAY_AUTH_TOKEN_PATH": str(stored)} if stored.exists() else {"RAY_AUTH_TOKEN": token_hex()})
    environment = options.pop("runtime_env", None) or {}
    variables = {"HOME": str(true_home)} | environment.get("env_vars", {})
    os.environ["HOME"] = str(home)
    try:
        ray.init(**options, runtime_env={**environment, "env_vars": variables})
    finally:
        os.environ["HOME"] = str(true_home)


def generate(
    dataset: Dataset,
    model: str,
    sampling_params: SamplingParams | None = None,
    *,
    column: str | None = None,
    num_engines: int | None = None,
    batch_size: int = 256,
    lora_request: LoRARequest | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    ray_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Add the model's answers to a dataset, lazily, as `map_batches` would. Other keywords are those of `LLM`.

    `column`, by default `prompt` or `messages`, holds text, token ids or a conversation. A row that is refused or
    fails gets an `error`, and the rest complete. `ray_options` go to `map_batches`.
    """
    args = EngineArgs(model, **options)
    if args.nnodes > 1:
        raise StartupError(f"An actor's engine runs on one host, and nnodes is {args.nnodes}. Leave it out.")
    if not isinstance(dataset, Dataset):
        raise InvalidRequestError.expected("dataset", "a Ray Data dataset", dataset)
    if not isinstance(sampling_params, SamplingParams | None):
        raise InvalidRequestError.expected("sampling_params", "a SamplingParams", sampling_params)
    batch_size = integer("batch_size", batch_size, 1)
    if schema := dataset.schema(fetch_if_missing=False):  # Otherwise the first batch is checked.
        _prompt_column(schema.names, column)

    init()
    gpus = [node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]]
    wanted = args.tensor_parallel_size * args.data_parallel_size
    if "num_gpus" not in (ray_options or {}) and 0 < max(gpus) < wanted:
        raise StartupError(f"An engine needs {wanted} GPUs on one node, and the largest node has {max(gpus):g}.")
    # Actors that reserved every CPU would wait for ever on the tasks that read their input.
    ray_options = {"num_cpus": 0, "num_gpus": wanted if any(gpus) else 0, **(ray_options or {})}
    if num_engines is None:
        each = ray_options["num_gpus"]
        num_engines = max(1, sum(int(count / each) for count in gpus)) if each else 1
    # With two batches at once, the next one fills the slots that the last one's longest rows leave idle.
    pool = ActorPoolStrategy(
        size=integer("num_engines", num_engines, 1),
        max_concurrent_calls_per_actor=2,
        max_tasks_in_flight_per_actor=2,
        enable_true_multi_threading=True,
    )
    job = _Job(model, options, sampling_params, column, lora_request, chat_template_kwargs, args.seed)
    # Ray hands out and retries whole blocks, and a block of its usual size holds hours of work.
    return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
        Engine, fn_constructor_args=[job], compute=pool, batch_size=batch_size, batch_format="pyarrow", **ray_options
    )


@dataclass(frozen=True)
class _Job:
    model: str
    options: dict[str, Any]
    params: SamplingParams | None
    column: str | None
    adapter: LoRARequest | None
    chat_template_kwargs: Mapping[str, Any] | None
    seed: int | None


class Engine:
    """What each actor runs. Its core is a child of the actor's process, and ends with it."""

    def __init__(self, job: _Job) -> None:
        if not ray.get_gpu_ids():  # Ray leaves every GPU of the node in view of an actor that was given none.
            os.environ["JAX_PLATFORMS"] = "cpu"
        self._job, self._llm = job, LLM(job.model, **job.options)
        self._params = job.params or self._llm.get_default_sampling_params()

    def __call__(self, batch: pa.Table) -> pa.Table:
        job, column = self._job, _prompt_column(batch.column_names, self._job.column)
        results: dict[int, list[dict[str, Any]]] = {}
        prompts: list[tuple[int, Any, SamplingParams]] = []
        chats: list[tuple[int, Any, SamplingParams]] = []
        for place, row in enumerate(_read(batch, column)):
            try:
                if not isinstance(prompt := row.get(column), str | list):
                    raise InvalidRequestError.expected(column, "text, token ids or a list of messages", prompt)
                if prompt and isinstance(prompt[0], dict):
                    chats.append((place, prompt, self._params_of(row)))
                else:
                    prompts.append((place, {"prompt": prompt}, self._params_of(row)))
            except InvalidRequestError as error:
                results[place] = [_failure(error)]
        runs: list[tuple[Any, Any, dict[str, Any]]] = [
            (prompts, self._llm.generate, {}),
            (chats, self._llm.chat, {"chat_template_kwargs": job.chat_template_kwargs}),
        ]
        for work, run, keywords in runs:
            if work:
                places, inputs, params = zip(*work, strict=True)
                outputs = run(inputs, params, use_tqdm=False, lora_request=job.adapter, **keywords)
                results.update(zip(places, map(_results_of, outputs), strict=True))
        sources = [place for place in range(len(batch)) for _ in results[place]]
        added = pa.Table.from_pylist([result for place in range(len(batch)) for result in results[place]], _RESULTS)
        batch = batch if len(sources) == len(batch) else batch.take(sources)
        for name in added.column_names:
            batch = batch.append_column(name, added[name])
        return batch

    def _params_of(self, row: dict[str, Any]) -> SamplingParams:
        own = row.get("sampling_params", {})
        if not (isinstance(own, dict) and own.keys() <= _PARAM_NAMES):
            raise InvalidRequestError.expected("sampling_params", "keyed by the fields of SamplingParams", own)
        params = replace(self._params, **own)
        if params.seed is None and self._job.seed is not None:
            # The engine would seed requests in their order of arrival, which a retry or another actor changes.
            identity = json.dumps([self._job.seed, row], sort_keys=True, default=repr)
            params.seed = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8])
        return params


def _prompt_column(names: Sequence[str], asked: str | None) -> str:
    if taken := [name for name in _RESULTS.names if name in names]:
        raise InvalidRequestError(f"The results would overwrite the columns {taken}. Rename or drop them.", "dataset")
    wanted = ["prompt", "messages"] if asked is None else [asked]
    if len(found := [name for name in wanted if name in names]) != 1:
        problem = "both 'prompt' and 'messages'" if found else f"no column {' or '.join(map(brief, wanted))}"
        raise InvalidRequestError(f"The dataset has {problem}. Pass column= with one of {list(names)}.", "column")
    return found[0]


def _read(batch: pa.Table, column: str) -> list[dict[str, Any]]:
    """Each row's request, and the integers and text that tell it from another row with the same request."""
    labels = pa.types.is_integer, pa.types.is_string, pa.types.is_large_string
    names = [f.name for f in batch.schema if f.name in (column, "sampling_params") or any(t(f.type) for t in labels)]
    return _without_nulls(batch.select(names).to_pylist())


def _without_nulls(value: Any) -> Any:
    """Arrow gives each of a column's objects the keys of all the others in its block, set to null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _failure(error: Exception) -> dict[str, Any]:
    return {"choice_index": 0, "finish_reason": "error", "error": str(error) or repr(error)}


def _results_of(output: RequestOutput) -> list[dict[str, Any]]:
    if output.error:
        return [_failure(output.error)]
    return [
        {
            "choice_index": choice.index,
            "generated_text": choice.text,
            "generated_tokens": choice.token_ids,
            "num_input_tokens": len(output.prompt_token_ids),
            "finish_reason": choice.finish_reason,
            "logprobs": _listed(choice.logprobs),
            "prompt_logprobs": _listed(output.prompt_logprobs),
        }
        for choice in output.outputs
    ]


def _listed(positions: Sequence[dict[int, Logprob] | None] | None) -> list[list[dict[str, Any]]] | None:
    if positions is None:
        return None
    return [[{"token_id": token, "logprob": it.logprob} for token, it in (top or {}).items()] for top in positions]
