"""What a sentence-transformers folder says about the text that goes in, and the vector that comes out.

pooler.py reads the steps in between.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct, field

from jaxserve.errors import StartupError, brief
from jaxserve.files.model_files import ModelFiles

type Activation = Literal["identity", "sigmoid", "tanh", "softmax"]
type Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
_Size = Annotated[int, msgspec.Meta(gt=0)]

_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Softmax": "softmax",
}
_TRANSFORMER_FILE, _MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_UNSUPPORTED_KEYS = "config_args", "config_kwargs", "query_length", "document_length", "query_expansion"


class InputSettings(Struct, frozen=True, kw_only=True):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    uses_template: bool = False
    """Whether an input is rendered as messages, by the tokenizer's chat template."""
    has_content_parts: bool = False
    """Whether that template takes a message's content as a list of parts."""
    template_variables: dict[str, Any] = {}
    truncate_dim: int | None = None
    similarity: Similarity = "cosine"
    activation: Activation | None = None
    """A cross-encoder's."""


class _TokenizerOptions(Struct, forbid_unknown_fields=True):
    model_max_length: _Size | None = None
    padding_side: Any = None
    trust_remote_code: Any = None


class _TextOptions(Struct, forbid_unknown_fields=True):
    max_length: _Size | None = None
    truncation: Any = True
    padding: Any = None


class _Processing(Struct):
    text: _TextOptions = field(default_factory=_TextOptions)
    common: _TextOptions = field(default_factory=_TextOptions)
    chat_template: dict[str, Any] = {}


class _Transformer(Struct):
    max_seq_length: _Size | None = None
    do_lower_case: bool = False
    tokenizer_args: _TokenizerOptions = field(default_factory=_TokenizerOptions)
    processor_kwargs: _TokenizerOptions = field(default_factory=_TokenizerOptions)
    processing_kwargs: _Processing = field(default_factory=_Processing)
    modality_config: dict[str, dict[str, Any]] = {}


class _Model(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Size | None = None
    similarity_fn_name: Similarity | None = None
    activation_fn: str | None = None


def read_input_settings(files: ModelFiles, config: dict[str, Any]) -> InputSettings:
    """A folder without these files has the defaults. What would change the numbers, and is not done, is refused."""
    given = files.read_json(_TRANSFORMER_FILE)
    transformer = _checked(given, _Transformer, _TRANSFORMER_FILE)
    model = _checked(files.read_json(_MODEL_FILE), _Model, _MODEL_FILE)
    processing = transformer.processing_kwargs
    variables = dict(processing.chat_template)
    unsupported = {
        **{key: given.get(key) for key in _UNSUPPORTED_KEYS},
        "truncation": any(
            part.truncation not in (True, "longest_first") for part in (processing.text, processing.common)
        ),
        "restore_suffix": variables.pop("restore_suffix", True) is not True,
        "a named chat_template": variables.pop("chat_template", "default") != "default",
    }
    for name, is_set in unsupported.items():
        if is_set:
            raise StartupError(f"{_TRANSFORMER_FILE} sets {name}, which is not supported.")
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise StartupError(f"default_prompt_name is {brief(model.default_prompt_name)}, and {_MODEL_FILE} lacks it.")
    lengths = (  # The first that is set wins.
        variables.pop("max_length", None),
        processing.text.max_length,
        processing.common.max_length,
        transformer.tokenizer_args.model_max_length,
        transformer.processor_kwargs.model_max_length,
        transformer.max_seq_length,
    )
    messages = transformer.modality_config.get("message")
    return InputSettings(
        max_seq_length=next((length for length in lengths if isinstance(length, int)), None),
        do_lower_case=transformer.do_lower_case,
        prompts=prompts,
        default_prompt_name=model.default_prompt_name,
        uses_template=messages is not None,
        has_content_parts=(messages or {}).get("format") == "structured",
        template_variables=variables,
        truncate_dim=model.truncate_dim,
        similarity=model.similarity_fn_name or "cosine",
        activation=_activation(model, config),
    )


def _activation(model: _Model, config: dict[str, Any]) -> Activation | None:
    """Three releases of sentence-transformers have kept its class's name in three places."""
    section = config.get("sentence_transformers")
    in_section = section.get("activation_fn") if isinstance(section, dict) else None
    name = model.activation_fn or in_section or config.get("sbert_ce_default_activation_function")
    if name is None:
        return None
    module, _, kind = str(name).rpartition(".")
    if not module.startswith("torch.nn") or kind not in _ACTIVATIONS:
        raise StartupError(f"The model's activation is {brief(name)}. Supported: torch's {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[kind]


def _checked[T](settings: dict[str, Any], kind: type[T], filename: str) -> T:
    try:
        return msgspec.convert({key: value for key, value in settings.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{filename} cannot be used: {error}.") from error
