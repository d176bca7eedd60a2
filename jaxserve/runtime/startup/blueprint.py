"""What a checkpoint's small files and the options say of a model, before there is a device or a weight."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from jaxserve.checkpoints.cache_scales import read_cache_scales
from jaxserve.checkpoints.eagle3_tensors import complete_eagle3_config
from jaxserve.checkpoints.quantisation import Quantisation
from jaxserve.checkpoints.tensor_files import Tensor, differ, open_module, open_tensors, read_index
from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError, brief
from jaxserve.files.model_files import ModelFiles
from jaxserve.files.pooler import Normalize, Pooler, read_pooler
from jaxserve.models import read_config
from jaxserve.models.backend import Backend
from jaxserve.models.config import LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.encoders import needs_a_cache, read_pooling_config
from jaxserve.models.encoders.head import PoolingHead, unused_modules
from jaxserve.models.families.eagle3 import Eagle3
from jaxserve.models.families.eagle3_config import Eagle3Config, read_eagle3_config
from jaxserve.models.sharding import Layout
from jaxserve.models.towers import read_tower
from jaxserve.models.weights import Scope
from jaxserve.pallas_kernels.attention.pool_types import FP8

logger = logging.getLogger(__name__)

_DTYPES = {
    "bfloat16": jnp.bfloat16,
    "float16": jnp.float16,
    "half": jnp.float16,
    "float32": jnp.float32,
    "float": jnp.float32,
}
_PLAIN: dict[str, Any] = {
    name: getattr(EngineArgs, name) for name in ("speculative_config", "enable_lora", "max_loras", "max_lora_rank")
}
_MOST_VOCABULARY_PADDING = 0.02
_READ_ELSEWHERE = (
    *("eos_token_id", "dtype", "torch_dtype", "quantization_config", "compression_config"),
    *("is_matryoshka", "matryoshka_dimensions"),
    *("architectures", "is_original_qwen3_reranker", "method"),  # vLLM needs these beside classifier_from_token.
)
_OF_THE_CACHE = "kv_cache_dtype", "kv_cache_memory_bytes", "num_gpu_blocks_override", "swap_space"


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    args: EngineArgs
    family: type[Decoder]
    config: ModelConfig
    quantisation: Quantisation
    dtype: Any
    files: ModelFiles
    draft: "Blueprint | None" = None
    """The model that drafts for this one."""
    is_mtp_head: bool = False
    target: "Blueprint | None" = None
    """For an EAGLE-3 head: the model that it drafts for."""
    pooler: Pooler | None = None
    """Set if the model takes whole inputs, keeps no cache, and gives a vector for each."""
    why_no_tower: str | None = None
    """Set if config.json describes a vision tower that cannot be served."""

    @classmethod
    def read(cls, args: EngineArgs, files: ModelFiles, draft_files: ModelFiles | None = None) -> "Blueprint":
        """Without `draft_files`, any draft model is looked for by its name."""
        given = files.read_config(args.hf_overrides)
        family, config, pooler = _read_model(files, given, args)
        quantisation = Quantisation.from_config(given, args.quantization)
        if args.enable_expert_parallel and not config.experts:
            raise StartupError("enable_expert_parallel is set, and this model has no experts. Leave it out.")
        if pooler and args.speculative_config:
            raise StartupError("speculative_config is set, and this model does not generate. Leave it out.")
        blueprint = cls(
            args=args,
            family=family,
            config=config,
            quantisation=quantisation,
            dtype=_DTYPES.get(args.dtype) or _default_dtype(given, family, pooler),
            files=files,
            pooler=pooler,
        )
        blueprint = blueprint._with_tower(given)
        method = (args.speculative_config or {}).get("method", "")
        draft = None
        if method == "mtp":
            draft = blueprint._mtp_head()
        elif method == "draft_model":
            draft = blueprint._draft_model(draft_files)
        elif method == "eagle3":
            draft = blueprint._eagle3_head(draft_files)
        return replace(blueprint._knowing_the_index(), draft=draft)

    def log_what_is_not_used(self, files: ModelFiles) -> None:
        if self.why_no_tower:
            logger.warning("The model takes no pictures. %s", self.why_no_tower)
        overrides = self.args.hf_overrides or {}
        for key in overrides.keys() - _READ_ELSEWHERE:
            try:
                others = {name: value for name, value in overrides.items() if name != key}
                given = files.read_config(others)
                family, config, pooler = _read_model(files, given, self.args)
            except StartupError:
                continue
            config = replace(self, config=config)._with_tower(given).config
            if (family, config, pooler) == (self.family, self.config, self.pooler):
                logger.warning("%s in hf_overrides changes nothing in this model. Check its spelling.", brief(key))
        for option in _OF_THE_CACHE if self.pooler else ():
            if getattr(self.args, option) not in (getattr(EngineArgs, option), 0):
                logger.warning("%s has no effect on a model that embeds or classifies, which keeps no cache.", option)

    def open_tensors(self) -> dict[str, Tensor]:
        """Downloads what is needed, and reads no weight."""
        tensors = open_tensors(self.files, self.family, self.config)
        if not self.pooler:
            return tensors
        unused = unused_modules(self.family, self.pooler)
        tensors = {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] not in unused}
        for layer in self.pooler.layers:
            if not isinstance(layer, Normalize):
                tensors |= open_module(self.files, layer.folder)
        return tensors

    def knowing(self, tensors: Mapping[str, Tensor]) -> "Blueprint":
        """Correct the config by what the checkpoint really holds."""
        quantisation = self.quantisation.knowing((name, tensor.name) for name, tensor in tensors.items())
        if self.is_mtp_head:  # Quantisers often leave it alone, and do not say so.
            return replace(self, quantisation=quantisation if quantisation.packed else replace(quantisation, rule=None))
        config, head, embedding = self.config, tensors.get("lm_head.weight"), f"{self.family.EMBEDDING}.weight"
        if self.target and isinstance(config, Eagle3Config):
            config = complete_eagle3_config(config, self.files, tensors, self.target._stored_embedding())
        elif config.tied_embeddings:  # A head of its own is used whatever the config says, as in transformers.
            is_own = head is not None and embedding in tensors and differ(head, tensors[embedding])
            config = replace(config, tied_embeddings=not is_own and "lm_head" not in (quantisation.packed or ()))
        elif not head and embedding in tensors and not tensors[embedding].name.count("model."):
            config = replace(config, tied_embeddings=True, has_head=False)
        if config.tower and not any(map(config.tower.family.name_of, tensors)):  # Some tools strip it.
            config = replace(config, tower=None)
        if self.pool_dtype == FP8:
            config = replace(config, cache_scales=read_cache_scales(tensors, len(config.layers)))
        return replace(self, config=config, quantisation=quantisation)

    @property
    def with_draft(self) -> list["Blueprint"]:
        return [self, self.draft] if self.draft else [self]

    @property
    def pool_dtype(self) -> Any:
        return self.dtype if self.args.kv_cache_dtype == "auto" else FP8

    def build(self, mesh: Mesh | AbstractMesh, backend: Backend) -> Decoder:
        """The model, with abstract weights."""
        layout = Layout(
            mesh=mesh,
            dtype=self.dtype,
            backend=backend,
            expert_parallel=self.args.enable_expert_parallel,
            adapter_slots=self.args.max_loras if self.args.enable_lora else 0,
            adapter_rank=self.args.max_lora_rank,
        )
        model = self.family(self.config, layout, self.quantisation)
        if self.pooler:
            scope = Scope(config=self.config, layout=layout, schemes=self.quantisation)
            model.head = PoolingHead(scope, model, self.pooler)
        return model

    def _with_tower(self, given: dict[str, Any]) -> "Blueprint":
        """A model whose tower cannot be served still serves text."""
        if self.pooler or not self.args.picture_limit or "vision_config" not in given:
            return self
        try:
            nested = self.files.read_json("processor_config.json").get("image_processor")
            stored = nested if isinstance(nested, dict) else self.files.read_json("preprocessor_config.json")
            tower = read_tower(given, self.config, [self.args.mm_processor_kwargs or {}, stored])
        except StartupError as error:
            return replace(self, why_no_tower=str(error))
        return replace(self, config=replace(self.config, tower=tower))

    def _knowing_the_index(self) -> "Blueprint":
        if self.args.load_format == "dummy" or not (index := read_index(self.files)):
            return self
        names = ((ours, name) for name in index if (ours := self.family.name_of(name, self.config)))
        return replace(self, quantisation=self.quantisation.knowing(names))

    def _stored_embedding(self) -> Tensor | None:
        return open_tensors(self.files, self.family, self.config).get(f"{self.family.EMBEDDING}.weight")

    def _mtp_head(self) -> "Blueprint":
        if not (family := self.family.mtp_head()):
            raise StartupError(
                f"The method mtp needs a checkpoint with an MTP layer, and a {self.family.ARCHITECTURES[0]} has none. "
                "Use ngram or draft_model in speculative_config."
            )
        config = replace(self.config, layers=(LayerKind("full_attention", self.config.layers[-1].sparse),), tower=None)
        args = replace(self.args, **_PLAIN)
        return replace(self, args=args, family=family, config=config, is_mtp_head=True)._knowing_the_index()

    def _draft_model(self, files: ModelFiles | None) -> "Blueprint":
        draft = Blueprint.read(*self._find_draft(files))
        if draft.pooler:
            raise StartupError("The draft model only embeds or classifies. Name one that generates.")
        ours, theirs = draft.config.vocab_size, self.config.vocab_size
        if abs(ours - theirs) > theirs * _MOST_VOCABULARY_PADDING:
            raise StartupError(
                f"The draft model has {ours:,} tokens and the model {theirs:,}. They must share a tokenizer."
            )
        return replace(draft, config=self._within_our_pages(draft.config))

    def _eagle3_head(self, files: ModelFiles | None) -> "Blueprint":
        args, files = self._find_draft(files)
        given = files.read_config(None)
        config = self._within_our_pages(read_eagle3_config(given, self.config), position_offset=1)
        quantisation = Quantisation.from_config(given, args.quantization)
        head = Blueprint(
            args=args, family=Eagle3, config=config, quantisation=quantisation, dtype=self.dtype, files=files
        )
        return replace(head._knowing_the_index(), target=self)

    def _find_draft(self, files: ModelFiles | None) -> tuple[EngineArgs, ModelFiles]:
        """The options and the files of the model that speculative_config names."""
        given = self.args.speculative_config or {}
        own: dict[str, Any] = {key: given.get(key) for key in ("model", "revision", "quantization")}
        args = replace(self.args, **own, **_PLAIN, hf_overrides=None, enable_expert_parallel=False)
        args = replace(args, language_model_only=True, limit_mm_per_prompt=None, mm_processor_kwargs=None)
        return args, files or ModelFiles.find(args.model, revision=args.revision, download_dir=args.download_dir)

    def _within_our_pages(self, draft: ModelConfig, *, position_offset: int = 0) -> ModelConfig:
        """A drafting model borrows one of our page tables, and cannot see pages that we have let go."""
        draft = replace(draft, in_one_table=True)
        windows = [self.config.window_of(mixer) for mixer in self.config.attending_types]
        if not windows or not all(windows):
            return draft
        layers = [
            replace(kind, mixer="sliding_attention") if kind.mixer == "full_attention" else kind
            for kind in draft.layers
        ]
        visible = max(min(filter(None, windows)) - position_offset, 1)
        window = min(visible, draft.window or visible)
        return replace(draft, layers=tuple(layers), window=window, context_length=self.config.context_length)


def _read_model(
    files: ModelFiles, given: dict[str, Any], args: EngineArgs
) -> tuple[type[Decoder], ModelConfig, Pooler | None]:
    pooler = read_pooler(files, given, **args.pooling_options)
    if not pooler:
        return *read_config(given), None
    family, config = read_pooling_config(given)
    if not needs_a_cache(config):
        return family, config, pooler
    if pooler.task == "embed" and pooler.modes == ("lasttoken",) and not pooler.layers and config.is_causal:
        return family, config, None  # Any model that generates can embed so.
    raise StartupError(
        f"{family.ARCHITECTURES[0]} cannot run without its caches, so it can only embed by its last token. "
        "This folder asks for another pooling, or for a classifier."
    )


def _default_dtype(given: dict[str, Any], family: type[Decoder], pooler: Pooler | None) -> Any:
    """Vectors are stored, and compared with those of other software, so a model that makes them is not rounded."""
    stored_as = given.get("dtype") or given.get("torch_dtype")
    if pooler and stored_as in ("float32", None):
        return jnp.float32
    return jnp.float16 if stored_as == "float16" and family.FITS_FLOAT16 else jnp.bfloat16
