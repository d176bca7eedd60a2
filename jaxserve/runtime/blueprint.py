"""What a checkpoint's small files and the options say of a model, before there is a device or a weight."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from jaxserve.checkpoints.quantisation import Quantisation
from jaxserve.checkpoints.tensor_files import Tensor, differ, read_index
from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError, brief
from jaxserve.model_files import ModelFiles
from jaxserve.models import read_config
from jaxserve.models.config import ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import Layout
from jaxserve.pallas_kernels.matmul import MatmulKernel
from jaxserve.pallas_kernels.matmul_xla import XlaMatmul
from jaxserve.pallas_kernels.pool_types import FP8

logger = logging.getLogger(__name__)

_DTYPES = {
    "bfloat16": jnp.bfloat16,
    "float16": jnp.float16,
    "half": jnp.float16,
    "float32": jnp.float32,
    "float": jnp.float32,
}
_READ_ELSEWHERE = ("eos_token_id", "dtype", "torch_dtype", "quantization_config", "compression_config")


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    args: EngineArgs
    family: type[Decoder]
    config: ModelConfig
    quantisation: Quantisation
    dtype: Any

    @classmethod
    def read(cls, args: EngineArgs, files: ModelFiles) -> "Blueprint":
        given = files.read_config(args.hf_overrides)
        family, config = read_config(given)
        quantisation = Quantisation.from_config(given, args.quantization)
        if args.load_format != "dummy" and (index := read_index(files)):
            quantisation = quantisation.knowing((ours, name) for name in index if (ours := family.rename(name)))
        if args.enable_expert_parallel and not config.experts:
            raise StartupError("enable_expert_parallel is set, and this model has no experts. Leave it out.")
        stored_as = given.get("dtype") or given.get("torch_dtype")
        is_half = stored_as == "float16" and family.FITS_FLOAT16
        dtype = _DTYPES.get(args.dtype) or (jnp.float16 if is_half else jnp.bfloat16)
        return cls(args=args, family=family, config=config, quantisation=quantisation, dtype=dtype)

    def log_what_is_not_used(self, files: ModelFiles) -> None:
        overrides = self.args.hf_overrides or {}
        for key in overrides.keys() - _READ_ELSEWHERE:
            try:
                without = read_config(files.read_config({k: value for k, value in overrides.items() if k != key}))
            except StartupError:
                continue
            if without == (self.family, self.config):
                logger.warning("%s in hf_overrides changes nothing in this model. Check its spelling.", brief(key))
        if self.quantisation.quantises_activations:
            logger.info(
                "Weights stay in %s, and activations in %s: the checkpoint's scales for them and the cache are unused.",
                self.quantisation.method,
                jnp.dtype(self.dtype).name,
            )

    def knowing(self, tensors: Mapping[str, Tensor]) -> "Blueprint":
        """Correct the config by what the checkpoint really holds."""
        quantisation = self.quantisation.knowing((name, tensor.name) for name, tensor in tensors.items())
        config, head, embedding = self.config, tensors.get("lm_head.weight"), f"{self.family.EMBEDDING}.weight"
        if config.tied_embeddings:  # A head of its own is used whatever the config says, as in transformers.
            is_own = head is not None and embedding in tensors and differ(head, tensors[embedding])
            config = replace(config, tied_embeddings=not is_own and "lm_head" not in (quantisation.packed or ()))
        return replace(self, config=config, quantisation=quantisation)

    @property
    def pool_dtype(self) -> Any:
        return self.dtype if self.args.kv_cache_dtype == "auto" else FP8

    def build(self, mesh: Mesh | AbstractMesh, *, on_cpu: bool, matmul: MatmulKernel | None = None) -> Decoder:
        """The model, with abstract weights."""
        layout = Layout(
            mesh=mesh,
            on_cpu=on_cpu,
            dtype=self.dtype,
            matmul=matmul or XlaMatmul(on_cpu=on_cpu),
            expert_parallel=self.args.enable_expert_parallel,
            adapter_slots=self.args.max_loras if self.args.enable_lora else 0,
            adapter_rank=self.args.max_lora_rank,
        )
        return self.family(self.config, layout, self.quantisation)
