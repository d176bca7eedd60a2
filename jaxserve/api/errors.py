"""Every error as a status, headers and a body in OpenAI's shape or in Anthropic's."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from jaxserve.errors import EngineUnavailableError, InvalidRequestError, RequestFailedError
from jaxserve.text.tokenizer import well_formed

logger = logging.getLogger(__name__)

_LONGEST_MESSAGE = 8192
_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = _TYPES | {408: "timeout_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        kind = _TYPES.get(status, "invalid_request_error")
        message = well_formed(message[:_LONGEST_MESSAGE])  # A template's complaint may quote a whole prompt.
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, self.body["error"]["message"]), self.__dict__

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case InvalidRequestError(code="context_length_exceeded"):  # LangChain looks for these words.
                return cls(400, f"The prompt is too long. {error}", param=error.param, code=error.code)
            case InvalidRequestError():
                return cls(400, str(error), param=error.param, code=error.code)
            case RequestFailedError():
                return cls(500, str(error), code="request_failed", headers={"x-should-retry": "false"})
            case EngineUnavailableError():
                return cls(503, str(error), code="engine_unavailable")
            case HTTPException():
                return cls(error.status_code, f"{error.detail}. /openapi.json lists the routes.", headers=error.headers)
        logger.error("A request failed in the server.", exc_info=error)
        return cls.unexpected(error)

    @classmethod
    def unexpected(cls, error: Exception) -> "ApiError":
        return cls.of(RequestFailedError(f"This request failed: {type(error).__name__}: {error}"))

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.body["error"]["message"]}}

    def response(self, path: str = "") -> Response:
        """In the shape that the clients of this route expect."""
        return json_response(self.anthropic_body if is_anthropic(path) else self.body, self.status, self.headers)


def is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")
