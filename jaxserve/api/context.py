"""All that reading a body may depend on. It holds no engine, so a reader process can have a copy."""

from dataclasses import dataclass, field
from typing import Any

from jaxserve.api.errors import ApiError
from jaxserve.config import ServerArgs
from jaxserve.engine.admission.admission import Admission
from jaxserve.engine.admission.pictures.prompt import PicturePrompt, Supplies
from jaxserve.errors import InvalidRequestError, brief
from jaxserve.files.adapter_files import is_unchanged
from jaxserve.protocol.messages import Adapter, CoreInfo
from jaxserve.text.content import PicturePart
from jaxserve.text.dialect import Dialect, require
from jaxserve.text.prompt import TextPrompt

MOST_NOTICES = 256
_LEAST_COUNTED = 256 * 1024


class HasPicturesError(Exception):
    """The body must be read again, by a reader for pictures, once these URLs have been fetched."""

    def __init__(self, urls: dict[str, PicturePart]) -> None:
        self.urls = urls


@dataclass(frozen=True, kw_only=True)
class Context:
    admission: Admission
    dialect: Dialect | None
    has_tokenizer: bool = True
    info: CoreInfo
    args: ServerArgs
    model_names: list[str]
    lets_clients_go_first: bool
    keeps_prompts: bool
    """Their text, for incident reports."""
    window: int
    """The requests of one call that the engine has at a time. Twice its slots fill each as soon as it is free."""

    # These differ from call to call.
    adapters: dict[str, Adapter] = field(default_factory=dict)
    tenant: str = ""
    request_id: str = ""
    notices: list[str] = field(default_factory=list)
    supplies: Supplies | None = None
    """Only a reader for pictures has them."""

    @property
    def chat_dialect(self) -> Dialect:
        """Raises if the model cannot chat."""
        return require(self.dialect, has_tokenizer=self.has_tokenizer)

    def model_name(self, asked: str | None) -> str:
        names = [*self.model_names, *self.adapters.copy()]
        if asked and asked not in names:
            problem = f"The model {brief(asked)} is not served here. This server has: {', '.join(names)}."
            raise ApiError(404, problem, param="model", code="model_not_found")
        return asked or self.model_names[0]

    def admission_options(self, model: str | None, priority: int, cache_salt: str | None) -> dict[str, Any]:
        """What any route passes to `Admission.settings`. No API key can learn of another's cached prompts."""
        if priority < 0 and not self.lets_clients_go_first:
            problem = "A priority below 0 would interrupt other clients. It needs --scheduling-policy priority."
            raise InvalidRequestError(problem, "priority", code="unsupported_parameter")
        adapter = self.adapters.get(self.model_name(model))
        if adapter and not is_unchanged(adapter.folder, adapter.stamp):
            raise InvalidRequestError(f"The files of the adapter {brief(model)} have changed. Load it again.", "model")
        return {"adapter": adapter, "priority": priority, "cache_salt": self.tenant + (cache_salt or "")}

    def with_pictures(self, prompt: TextPrompt, settings: Any) -> TextPrompt | PicturePrompt:
        """`settings` are the request's mm_processor_kwargs."""
        self.admission.check_picture_settings(settings)
        if not (prompt.pictures and self.admission.pictures):
            return prompt
        if self.supplies is None:
            raise HasPicturesError(self.admission.pictures.urls(prompt.pictures))
        return self.admission.pictures.write_in(prompt, prompt.pictures, self.supplies, settings)

    def tokens_to_count(self, prompt: TextPrompt | PicturePrompt) -> list[int]:
        """For the routes that run nothing, and so take a text that is longer than the context."""
        limit = max(2 * self.info.max_model_len, _LEAST_COUNTED)
        token_ids, _ = prompt.encode_enough(self.admission.tokenizer(prompt.param), limit)
        if len(token_ids) > limit:
            problem = f"{prompt.param} comes to more than the limit of {limit:,} tokens. Send it in parts."
            raise InvalidRequestError(problem, prompt.param, code="call_too_large")
        return token_ids

    def notify(self, notice: str) -> None:
        """Tell the operator, who hears each thing once."""
        if len(self.notices) < MOST_NOTICES:
            self.notices.append(notice)
