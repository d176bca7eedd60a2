"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2 and the text model of SmolVLM."""

from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.decoder import Decoder


class Llama(Decoder):
    ARCHITECTURES = ["LlamaForCausalLM", "Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"]
    MODEL_TYPES = ["llama"]
    DEFAULTS = {"max_position_embeddings": 2048}

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        return ModelConfig.from_fields(fields | {"layer_types": None})
