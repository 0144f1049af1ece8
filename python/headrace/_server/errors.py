"""A request's failure, which each API words in its own way."""

from __future__ import annotations

import logging

from headrace import DeviceError, InputError
from headrace._generation.settings import FieldError
from headrace._generation.settings import Json as Json
from headrace._text import ContextError

_OPENAI_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    @staticmethod
    def of(error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextError):
            return _ContextApiError(error)
        if isinstance(error, InputError):
            return ApiError(400, str(error), param=error.field if isinstance(error, FieldError) else None)
        if isinstance(error, RecursionError):
            return ApiError(400, "the body is nested too deeply")
        if isinstance(error, DeviceError):
            return ApiError(500, str(error))
        logging.getLogger("headrace").error("a request failed", exc_info=error)
        return ApiError(500, "an internal error, which the server has logged")

    def for_openai(self) -> Json:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}


class _ContextApiError(ApiError):
    """Clients know it by each API's own words, and then shorten the conversation."""

    def __init__(self, error: ContextError) -> None:
        context = error.limit + 1  # the limit leaves room for a token
        message = (
            f"This model's maximum context length is {context} tokens. However, your prompt has at least "
            f"{error.tokens} tokens, which leaves no room for an answer. Please reduce its length."
        )
        super().__init__(400, message, param="messages", code="context_length_exceeded")
        self._for_anthropic = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"

    def for_anthropic(self) -> Json:
        return ApiError(400, self._for_anthropic).for_anthropic()
