"""How this model embeds, scores and classifies, from its folder and the engine's options. Calls start from here."""

import logging
from collections.abc import Container
from typing import Any

from tokenizers import normalizers

from jaxserve.config.engine import EngineArgs
from jaxserve.config.pooling import PoolingParams, read_pooler_config
from jaxserve.engine.admission.readout import Readout
from jaxserve.engine.admission.tasks import Task, tasks_of
from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.files.input_settings import InputSettings, read_input_settings
from jaxserve.files.model_files import ModelFiles
from jaxserve.files.pooler import read_pooler
from jaxserve.protocol.messages import CoreInfo
from jaxserve.text.inputs.template import QWEN3_RERANKER, InputTemplate
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_ACTIVATION_BY_PROBLEM = {"regression": "identity", "multi_label_classification": "sigmoid"}


class PoolingModel:
    def __init__(
        self, args: EngineArgs, files: ModelFiles, config: dict[str, Any], info: CoreInfo, tokenizer: Tokenizer | None
    ) -> None:
        self._pooling_options = args.pooling_options
        self.pooler = read_pooler(files, config, **args.pooling_options)
        """None for a model that generates, whose embedding is its last token's state."""
        self.tasks = tasks_of(self.pooler, has_head=info.has_head)
        self.settings = read_input_settings(files, config) if self.pooler else InputSettings()
        self.context = info.max_model_len
        self.max_length: int | None = None
        """What an input is cut to. A model that generates refuses one that is too long."""
        self.template: InputTemplate | None = None
        self.has_tokenizer = tokenizer is not None
        self.cuts_left = bool(self.pooler and tokenizer and tokenizer.input_rules.cuts_left)
        self._options = read_pooler_config(args.pooler_config)
        self._problem_type = str(config.get("problem_type"))
        self._dimensions = trained_dimensions(config, info.hidden_size)
        self._check_options()
        if self.pooler:
            own_length = self.settings.max_seq_length or (tokenizer and tokenizer.input_rules.max_length)
            self.max_length = min(args.asked_context or own_length or self.context, self.context)
            logger.info("This model can %s. Inputs are cut to %d tokens.", " and ".join(self.tasks), self.max_length)
        if self.pooler and tokenizer:
            if self.settings.do_lower_case:
                steps = normalizers.Lowercase(), tokenizer.backend.normalizer
                tokenizer.backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
            self.template = self._choose_template(args.chat_template, tokenizer, config)

    @property
    def is_classifier(self) -> bool:
        return "classify" in self.tasks

    def check_replacement(self, files: ModelFiles, config: dict[str, Any]) -> None:
        """Raises unless new weights make their vectors in the way that callers already rely on."""
        pooler = read_pooler(files, config, **self._pooling_options)
        if pooler != self.pooler:
            raise StartupError(
                "This checkpoint differs from the one being served in its pooling, its modules or its labels. "
                "Save it with the same modules.json and config.json, or start the engine again."
            )

    def readout(self, task: Task, params: PoolingParams) -> Readout:
        options = self._options
        use_activation = options.use_activation if params.use_activation is None else params.use_activation
        if self.is_classifier:
            if params.dimensions is not None:
                raise InvalidRequestError("dimensions cuts an embedding, and this model makes none.", "dimensions")
            return Readout(
                activation="identity" if use_activation is False else self._activation(task),
                logit_mean=options.logit_mean or 0.0,
                logit_sigma=options.logit_sigma or 1.0,
            )
        dimensions = params.dimensions or options.dimensions
        if dimensions is not None and dimensions not in self._dimensions:
            raise InvalidRequestError(
                f"This model was not trained for embeddings of {dimensions} dimensions. Leave dimensions out, or if it "
                """was, start it with --hf-overrides '{"is_matryoshka": true}'.""",
                "dimensions",
            )
        if use_activation is None:
            use_activation = self.pooler is None or self.pooler.normalised
        return Readout(
            activation="unit" if use_activation else "identity",
            dimensions=dimensions,
            truncate_dim=None if dimensions else self.settings.truncate_dim,
            similarity=self.settings.similarity if task == "score" else None,
        )

    def prompt(self, params: PoolingParams, usual_name: str | None) -> str:
        """The text to put before an input. `usual_name` is for a call that chooses none."""
        prompts = self.settings.prompts
        if params.instruction is not None:
            return params.instruction
        if params.prompt_name is None:
            return prompts.get(usual_name, "") if usual_name else ""
        if params.prompt_name not in prompts:
            known = f"It has {', '.join(prompts)}" if prompts else "Pass the prompt's text as instruction"
            raise InvalidRequestError(
                f"This model has no prompt named {brief(params.prompt_name)}. {known}.", "prompt_name"
            )
        return prompts[params.prompt_name]

    @property
    def document_prompt(self) -> str:
        return next(filter(None, map(self.settings.prompts.get, ("document", "passage", "corpus"))), "")

    def template_from(self, source: str, tokenizer: Tokenizer) -> InputTemplate:
        """Raises unless it shows the model its input."""
        template = InputTemplate(source, tokenizer, self.settings.template_variables, self.settings.has_content_parts)
        if not (template.takes(1) or (self.is_classifier and template.takes(2))):
            roles = "user, or query and document" if self.is_classifier else "user"
            raise StartupError(f"The chat template leaves the input out. It must show the messages of {roles}.")
        return template

    def _choose_template(self, given: str | None, tokenizer: Tokenizer, config: dict[str, Any]) -> InputTemplate | None:
        assert self.pooler
        if given is not None:
            return self.template_from(given, tokenizer)
        if self.settings.uses_template:
            if tokenizer.chat_template is None:
                raise StartupError("This model's inputs are messages, and it has no chat template. Pass chat_template.")
            return self.template_from(tokenizer.chat_template, tokenizer)
        if self.pooler.label_tokens and config.get("model_type") == "qwen3":
            return InputTemplate(QWEN3_RERANKER, tokenizer, {}, False)
        return None

    def _activation(self, task: Task) -> str:
        """A score is sentence-transformers', and the classes' probabilities are transformers'."""
        assert self.pooler
        if self.settings.activation:
            return self.settings.activation
        if task == "classify" and self._problem_type in _ACTIVATION_BY_PROBLEM:
            return _ACTIVATION_BY_PROBLEM[self._problem_type]
        return "sigmoid" if len(self.pooler.labels) == 1 else "softmax"

    def _check_options(self) -> None:
        options = self._options
        if not self.is_classifier and (options.logit_mean, options.logit_sigma) != (None, None):
            raise StartupError("In pooler_config, logit_mean and logit_sigma are for a classifier. Leave them out.")
        try:
            self.readout(self.tasks[-1], PoolingParams(dimensions=options.dimensions))
        except InvalidRequestError as error:
            raise StartupError(f"In pooler_config: {error}") from error


def trained_dimensions(config: dict[str, Any], hidden_size: int) -> Container[int]:
    """The sizes to which an embedding may be cut. The keys are those that vLLM reads."""
    if isinstance(listed := config.get("matryoshka_dimensions"), list):
        return [size for size in range(1, hidden_size + 1) if size in listed or size == hidden_size]
    return range(1, hidden_size + 1) if config.get("is_matryoshka") else [hidden_size]
