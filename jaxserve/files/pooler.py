"""How a model that embeds or classifies makes one vector of an input, as its folder says. Front and core both read it.

sentence-transformers lists the steps in modules.json, and keeps each one's settings and weights in a folder of its own.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from jaxserve.errors import StartupError, brief
from jaxserve.files.model_files import ModelFiles

type Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]

ENCODER_TYPES = "bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet", "modernbert"
"""As config.json has them in `model_type`."""
CLASSIFIER_SUFFIX = "ForSequenceClassification"

# Older folders have a flag for each mode. Their vectors are joined in this order.
_MODES_BY_FLAG: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_MODES_BY_TYPE: dict[str, Mode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_OTHER_HEADS = "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice"


class Dense(Struct, frozen=True, kw_only=True):
    folder: str
    in_features: _Size
    out_features: _Size
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = "sentence_embedding"


class LayerNorm(Struct, frozen=True, kw_only=True):
    folder: str


class Normalize(Struct, frozen=True):
    pass


class Pooler(Struct, frozen=True, kw_only=True):
    task: Literal["embed", "classify"]
    modes: tuple[Mode, ...] = ()
    """Their vectors are joined. There are none if the checkpoint's own classifier pools."""
    include_prompt: bool = True
    layers: tuple[Dense | LayerNorm | Normalize, ...] = ()
    """What the core applies to the pooled vector."""
    normalised: bool = False
    """Whether a last step scales the vector to length one. That is left to the front, which may cut it first."""
    labels: tuple[str, ...] = ()
    label_tokens: tuple[int, ...] = ()
    """A language model classifies by these tokens' logits. Two tokens for one label give the second less the first."""


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """A class of someone else's keeps its whole name, and so is never taken for the library's."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Pooling(Struct):
    pooling_mode: Mode | Annotated[list[Mode], msgspec.Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _LogitScore(Struct):
    true_token_id: int
    false_token_id: int | None = None


class _Classifier(Struct):
    """The keys of config.json. The last two are vLLM's."""

    architectures: list[str] | None = None
    id2label: dict[int, str] | None = None
    num_labels: Annotated[int, msgspec.Meta(gt=0, le=1 << 20)] | None = None
    classifier_from_token: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    method: Any = None


def read_pooler(
    files: ModelFiles,
    config: dict[str, Any],
    *,
    runner: str = "auto",
    convert: str = "auto",
    pooling_type: str | None = None,
) -> Pooler | None:
    """None for a model that generates. The keywords are vLLM's options."""
    if runner == "generate" or (convert == "none" and runner == "auto" and is_causal(config)):
        if not is_causal(config):
            raise StartupError("runner is generate, and this model only embeds or classifies. Leave it out.")
        if pooling_type or convert not in ("auto", "none"):
            raise StartupError("convert and pooling_type are for a model that does not generate. Leave them out.")
        return None
    pooler = _from_the_folder(files, config)
    is_asked_for = runner == "pooling" or convert == "embed" or pooling_type is not None
    if convert == "classify" and not (pooler and pooler.task == "classify"):
        raise StartupError(
            "convert is classify, and this checkpoint has no classifier. A language model can classify by its tokens: "
            """pass --hf-overrides '{"classifier_from_token": ["no", "yes"]}'."""
        )
    if (is_asked_for and not pooler) or (convert == "embed" and pooler and pooler.task != "embed"):
        pooler = Pooler(task="embed", modes=("lasttoken" if is_causal(config) else "mean",), normalised=True)
    if pooler and pooling_type:
        if not pooler.modes:
            raise StartupError("pooling_type is set, and this checkpoint's classifier pools by itself. Leave it out.")
        return replace(pooler, modes=(_MODES_BY_TYPE[pooling_type],))
    return pooler


def _from_the_folder(files: ModelFiles, config: dict[str, Any]) -> Pooler | None:
    classifier = _checked(config, _Classifier, "config.json")
    if classifier.classifier_from_token:
        return _from_tokens(files, classifier.classifier_from_token, classifier.method)
    if modules := _read_modules(files):
        return _from_modules(files, modules)
    architectures = classifier.architectures or []
    if any(name.endswith(CLASSIFIER_SUFFIX) for name in architectures):
        return Pooler(task="classify", labels=_labels(classifier))
    if any(name.endswith(_OTHER_HEADS) for name in architectures):
        raise StartupError(f"The head of {brief(architectures)} is not supported, only one {CLASSIFIER_SUFFIX}.")
    if settings := files.read_json("1_Pooling/config.json"):
        return replace(_read_pooling(settings, "1_Pooling"), normalised=True)
    return None if is_causal(config) else Pooler(task="embed", modes=("mean",))


def is_causal(config: dict[str, Any]) -> bool:
    """Whether a token attends only to those before it."""
    is_encoder = config.get("model_type") in ENCODER_TYPES
    return not (is_encoder or config.get("is_causal") is False or config.get("use_bidirectional_attention") is True)


def _read_modules(files: ModelFiles) -> list[_Module]:
    """Those that follow the transformer."""
    path = Path(files.folder, "modules.json")
    if not path.exists():
        return []
    try:
        modules = msgspec.json.decode(path.read_bytes(), type=list[_Module])
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"{path} cannot be read as a list of modules: {error}.") from error
    if not modules or modules[0].kind != "Transformer" or modules[0].path:
        found = brief(modules[0]) if modules else "nothing"
        raise StartupError(f"modules.json must start with a Transformer in the model's own folder, and has {found}.")
    return [module for module in modules[1:] if module.kind != "Dropout"]


def _from_modules(files: ModelFiles, modules: list[_Module]) -> Pooler:
    first, *rest = modules
    if first.kind == "LogitScore" and not rest:
        score = _checked(_settings_of(files, first), _LogitScore, f"{first.path}/config.json")
        tokens = tuple(token for token in (score.false_token_id, score.true_token_id) if token is not None)
        return Pooler(task="classify", modes=("lasttoken",), labels=("LABEL_0",), label_tokens=tokens)
    if first.kind != "Pooling":
        raise StartupError(f"modules.json has {brief(first.kind)} where a Pooling or a LogitScore is supported.")
    pooler = _read_pooling(_settings_of(files, first), first.path)
    layers = tuple(_read_layer(files, module) for module in rest)
    if any(isinstance(layer, Dense) and layer.module_output_name == "scores" for layer in layers[:-1]):
        raise StartupError("modules.json has more modules after the Dense that gives the scores.")
    match layers:
        case (*_, Dense(module_output_name="scores", out_features=count)):
            return replace(pooler, task="classify", layers=layers, labels=_unnamed_labels(count))
        case (*_, Normalize()):
            return replace(pooler, layers=layers[:-1], normalised=True)
    return replace(pooler, layers=layers)


def _read_pooling(settings: dict[str, Any], folder: str) -> Pooler:
    pooling = _checked(settings, _Pooling, f"{folder}/config.json")
    modes = pooling.pooling_mode or [mode for flag, mode in _MODES_BY_FLAG.items() if settings.get(flag)] or "mean"
    return Pooler(
        task="embed", modes=(modes,) if isinstance(modes, str) else tuple(modes), include_prompt=pooling.include_prompt
    )


def _read_layer(files: ModelFiles, module: _Module) -> Dense | LayerNorm | Normalize:
    if module.kind == "Dense":
        return _checked(_settings_of(files, module) | {"folder": module.path}, Dense, f"{module.path}/config.json")
    if module.kind == "LayerNorm":
        return LayerNorm(folder=module.path)
    if module.kind == "Normalize":
        return Normalize()
    raise StartupError(
        f"modules.json has {brief(module.kind)} after its Pooling. Supported there: Dense, LayerNorm and Normalize."
    )


def _settings_of(files: ModelFiles, module: _Module) -> dict[str, Any]:
    filename = f"{module.path}/config.json"
    files.fetch(filename)
    return files.read_json(filename)


def _from_tokens(files: ModelFiles, words: list[str], method: Any) -> Pooler:
    from tokenizers import Tokenizer

    if method not in (None, "from_2_way_softmax", "no_post_processing"):
        raise StartupError(f"method is {brief(method)}. Use from_2_way_softmax or no_post_processing.")
    is_difference = method != "no_post_processing"
    if is_difference and len(words) != 2:
        raise StartupError(f'classifier_from_token is {brief(words)}. Give two tokens, such as ["no", "yes"].')
    try:
        tokenizer = Tokenizer.from_file(str(Path(files.folder, "tokenizer.json")))
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"classifier_from_token needs the model's tokenizer.json: {error}.") from error
    tokens: tuple[Any, ...] = tuple(tokenizer.token_to_id(word) for word in words)
    if None in tokens:
        raise StartupError(f"classifier_from_token has {brief(words[tokens.index(None)])}, which is not one token.")
    labels = words[1:] if is_difference else words
    return Pooler(task="classify", modes=("lasttoken",), labels=tuple(labels), label_tokens=tokens)


def _labels(classifier: _Classifier) -> tuple[str, ...]:
    names = classifier.id2label or {}
    unnamed = _unnamed_labels(classifier.num_labels or len(names) or 2)
    return tuple(names.get(number, name) for number, name in enumerate(unnamed))


def _unnamed_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))


def _checked[T](settings: dict[str, Any], kind: type[T], filename: str) -> T:
    try:
        return msgspec.convert(settings, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise StartupError(f"{filename} cannot be used: {error}.") from error
