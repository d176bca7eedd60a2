"""sentence-transformers and ONNX Runtime in float32, each with the settings that are fastest on this machine."""

import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.bench.figures.harness import timed
from jaxserve.config.machine import usable_processors

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_AS_ONNX = "Xenova/all-MiniLM-L6-v2"
_MAX_SEQ_LENGTH = 256
_BATCH_SIZES = 1, 4, 8, 16, 32, 64


@dataclass(frozen=True, kw_only=True)
class Setting:
    batch_size: int = 8
    workers: int = 1
    """They share the processors equally, and each runs batches of its own."""
    is_fused: bool = False
    """Whether ONNX Runtime's optimiser for transformers has rewritten the graph."""

    @property
    def threads(self) -> int:
        return usable_processors() // self.workers


type Peer = Callable[[Sequence[str], Setting], np.ndarray]


def check_installed() -> None:
    missing = [name for name in ("sentence_transformers", "onnxruntime", "onnx") if not importlib.util.find_spec(name)]
    if missing:
        raise SystemExit(f"The peers need more packages: uv pip install {' '.join(missing).replace('_', '-')}")


def sentence_transformers(passages: Sequence[str], setting: Setting) -> np.ndarray:
    import torch

    def encode(worker: int) -> np.ndarray:
        torch.set_num_threads(setting.threads)
        own = list(passages[worker :: setting.workers])
        return _sentence_transformer(worker).encode(own, batch_size=setting.batch_size, show_progress_bar=False)

    for worker in range(setting.workers):
        _sentence_transformer(worker)
    with ThreadPoolExecutor(setting.workers) as pool:
        parts = list(pool.map(encode, range(setting.workers)))
    embeddings = np.empty((len(passages), parts[0].shape[1]), np.float32)
    for worker, part in enumerate(parts):
        embeddings[worker :: setting.workers] = part
    return embeddings


def onnx_runtime(passages: Sequence[str], setting: Setting) -> np.ndarray:
    """Passages are sorted by their tokens, so that batches have next to no padding."""
    session = _session(setting.threads, setting.is_fused)
    tokens = [encoding.ids for encoding in _tokenizer().encode_batch_fast(list(passages))]
    order = sorted(range(len(tokens)), key=lambda place: -len(tokens[place]))

    def embed(places: tuple[int, ...]) -> np.ndarray:
        ids = np.zeros((len(places), len(tokens[places[0]])), np.int64)
        mask = np.zeros_like(ids)
        for row, place in enumerate(places):
            ids[row, : len(tokens[place])] = tokens[place]
            mask[row, : len(tokens[place])] = 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = session.run(None, inputs)[0]
        sums = (mask[:, None, :].astype(np.float32) @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    with ThreadPoolExecutor(setting.workers) as pool:
        return np.concatenate(list(pool.map(embed, batched(order, setting.batch_size))))[np.argsort(order)]


def fastest_setting(peer: Peer, passages: list[str]) -> Setting:
    """Found on three runs of like lengths, whose batches are padded as little as those of the whole set."""
    by_length, run = sorted(passages, key=len), max(_BATCH_SIZES)
    sample = [text for sixth in (1, 3, 5) for text in by_length[sixth * len(passages) // 6 :][:run]]

    @cache
    def seconds(setting: Setting) -> float:
        peer(sample[:run:4], setting)  # This loads it.
        return timed(peer, sample, setting)[0]

    graphs = (False, True) if peer is onnx_runtime else (False,)
    layouts = (Setting(workers=count, is_fused=fused) for count in {1, usable_processors()} for fused in graphs)
    layout = min(layouts, key=seconds)
    return min((replace(layout, batch_size=size) for size in _BATCH_SIZES), key=seconds)


@cache
def _sentence_transformer(worker: int) -> Any:
    """One for each worker, since transformers' tokenizers are not safe to share."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER, device="cpu")


@cache
def _tokenizer() -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(EMBEDDER, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MAX_SEQ_LENGTH)
    return tokenizer


@cache
def _session(threads: int, is_fused: bool) -> Any:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(_AS_ONNX, "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        if is_fused:
            from onnxruntime.transformers.optimizer import optimize_model

            fused = optimize_model(path, model_type="bert", opt_level=0)
            path = str(Path(folder, "fused.onnx"))
            fused.save_model_to_file(path)
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
