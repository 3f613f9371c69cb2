"""Failures, and how each API words them."""

from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

Json = dict[str, Any]

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    """`param` is the field at fault, and `code` is OpenAI's name for the cause."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def for_openai(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> Response:
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        return json_response(body, self.status, _HEADERS.get(self.status))


def unsupported(field: str, advice: str = "") -> ApiError:
    message = f"{field} is not supported" + (f": {advice}" if advice else "")
    return ApiError(400, message, field, "unsupported_parameter")


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")
