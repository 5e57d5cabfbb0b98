"""Every failure as an HTTP status and a body in OpenAI's shape."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from steer import progress
from steer.backend.template_sandbox import TemplateError
from steer.errors import InputError, UnsupportedError

_MAX_MESSAGE_CHARACTERS = 1000  # a message may quote the request


class ApiError(HTTPException):
    """`param` is the request's field that caused it, and `code` is for programs to match."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message[:_MAX_MESSAGE_CHARACTERS], headers)
        self.param, self.code = param and param[:_MAX_MESSAGE_CHARACTERS], code

    @property
    def body(self) -> dict[str, Any]:
        is_internal = self.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR
        error_type = "server_error" if is_internal else "invalid_request_error"
        return {"error": {"message": self.detail, "type": error_type, "param": self.param, "code": self.code}}

    def create_response(self) -> Response:
        # `JSONResponse` cannot encode an unpaired surrogate, which a quoted request may hold.
        return Response(json.dumps(self.body), self.status_code, self.headers, "application/json")


def convert_error(error: Exception) -> ApiError:
    """The cause of an internal error is logged and not sent, since it can name the server's files."""
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            return _convert_validation_error(error)
        case InputError() | UnsupportedError() | TemplateError():
            return ApiError(HTTPStatus.BAD_REQUEST, str(error))
    progress.logger.error("A request failed: %r", error, exc_info=error)
    return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed; its log has the cause")


def _convert_validation_error(error: RequestValidationError) -> ApiError:
    first, *_ = error.errors()
    if first["type"] == "json_invalid":
        return ApiError(HTTPStatus.BAD_REQUEST, f"the body is not valid JSON: {first['ctx']['error']}")
    if not (param := ".".join(map(str, first["loc"][1:]))):
        message = "the body must be a JSON object, with the header Content-Type: application/json"
        return ApiError(HTTPStatus.BAD_REQUEST, message)
    reason = "this field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
    return ApiError(HTTPStatus.BAD_REQUEST, f"{param}: {reason.removeprefix('Value error, ')}", param=param)
