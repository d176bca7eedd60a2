"""/v1/embeddings."""

import base64
import time
import uuid
from typing import Any, ClassVar, Literal

from msgspec import Struct

from jaxserve.api import request_id
from jaxserve.api.openai.completions import each_prompt
from jaxserve.api.openai.reply import Json
from jaxserve.api.service import Service
from jaxserve.engine.embeddings import unit_vector
from jaxserve.engine.request import Request
from jaxserve.outputs import RequestOutput


class EmbeddingBody(Struct, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("normalize", "use_activation"), (True,)),
        "messages": (),
        "truncation_side": ("right",),
        "stream": (False,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    input: str | list[Any]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = None


class EmbeddingReply:
    is_stream = False

    def __init__(self, service: Service, body: EmbeddingBody) -> None:
        admission, name = service.front.admission, uuid.uuid4().hex
        options = service.admission_options(body.model, body.priority, body.cache_salt)
        params = admission.embedding_params(body.dimensions, body.truncate_prompt_tokens)
        self._body, self._model, self._id = body, service.model_name(body.model), f"embd-{request_id.current()}"

        def admit(prompt: Any, place: int) -> Request:
            return admission.admit(prompt, params, f"{self._id}-{name[:12]}-{place}", embeds=True, **options)

        self.requests = each_prompt(body.input, admit, field="input", add_special_tokens=body.add_special_tokens)

    def whole(self, outputs: list[RequestOutput]) -> Json:
        data = []
        for index, request in enumerate(self.requests):
            vector = unit_vector(request.embedding, self._body.dimensions)
            is_packed = self._body.encoding_format == "base64"
            embedding = base64.b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        tokens = sum(len(output.prompt_token_ids) for output in outputs)
        about = {"id": self._id, "object": "list", "created": int(time.time()), "model": self._model}
        return about | {"data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
