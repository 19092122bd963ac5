"""Every way in which a request fails. An error knows its HTTP status and its outcome label."""

from collections.abc import Mapping
from typing import Any, Self

from gateway.protocol import codec

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
URL_ELICITATION_REQUIRED = -32042
# The gateway's own codes lie outside the range that JSON-RPC reserves, as MCP asks.
LIMIT_REACHED = -31000
ACCESS_DENIED = -31001


class RpcError(Exception):
    """A JSON-RPC error. As it stands, one that a peer sent; the subclasses are the gateway's own."""

    code = INTERNAL_ERROR
    status = 200
    outcome = "error"

    def __init__(
        self,
        message: str,
        *,
        code: int | None = None,
        data: Any = None,
        status: int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.data = data
        self.headers = headers
        if code is not None:
            self.code = code
        if status is not None:
            self.status = status

    @classmethod
    def from_json(cls, error: Any) -> Self:
        if not isinstance(error, dict):
            return cls(str(error))
        code = error.get("code")
        return cls(
            str(error.get("message", "")), code=code if type(code) is int else None, data=error.get("data")
        )

    def to_json(self) -> dict[str, Any]:
        error = {"code": self.code, "message": self.message}
        return error if self.data is None else {**error, "data": self.data}

    def detail(self, key: str) -> Any:
        return self.data.get(key) if isinstance(self.data, dict) else None

    def copy(self) -> Self:
        """For an error raised many times: each raise would lengthen the one traceback."""
        twin = type(self).__new__(type(self), *self.args)
        vars(twin).update(vars(self))
        return twin


class BadRequest(RpcError):
    """The client's message is at fault."""

    code = INVALID_REQUEST
    status = 400
    outcome = "invalid"
    request_id: codec.Raw | None = None


class InvalidParams(BadRequest):
    code = INVALID_PARAMS


class HeaderMismatch(BadRequest):
    code = HEADER_MISMATCH


class MethodNotFound(BadRequest):
    code = METHOD_NOT_FOUND
    status = 404


class Retired(InvalidParams):
    """The operator has switched the client's revision off."""

    outcome = "retired"


class MissingCapability(BadRequest):
    code = MISSING_CAPABILITY

    def __init__(self, required: dict[str, Any], reason: str = "") -> None:
        needs = codec.encode(required).decode()
        message = f"The server needs a client capability that was not declared: {needs}. {reason}"
        super().__init__(message.strip(), data={"requiredCapabilities": required})


class Denied(RpcError):
    """The caller may not do this. The status is 401 or 403, and `headers` carries any challenge."""

    code = ACCESS_DENIED
    status = 403
    outcome = "denied"


class LimitReached(RpcError):
    """A stated limit refused the request. The message names the setting."""

    code = LIMIT_REACHED
    status = 503
    outcome = "limited"

    def __init__(self, message: str, *, status: int = 503, retry_after: int = 1) -> None:
        headers = None if status == 413 else {"Retry-After": str(retry_after)}
        super().__init__(message, status=status, headers=headers)


class Unavailable(RpcError):
    """The gateway cannot serve this just now: it is stopping, or its store is down."""

    status = 503
    outcome = "unavailable"


class BackendFailure(RpcError):
    """A backend gave no usable answer. Unless a subclass says otherwise, the request may have run."""

    status = 502
    outcome = "backend_failure"


class Unreachable(BackendFailure):
    """No connection, process or session could be had. The request did not run."""

    outcome = "unreachable"


class Interrupted(BackendFailure):
    """The request was sent, and the connection or process ended before the answer."""


class TimedOut(BackendFailure):
    status = 504
    outcome = "timeout"


class CredentialsRefused(BackendFailure):
    """The backend refused credentials that the client did not choose and cannot mend."""


class TokenOutdated(CredentialsRefused):
    """The backend refused the gateway's token, and the next request will have another."""


class Rejected(BackendFailure):
    """The backend turned the HTTP request away with a 4xx, before it ran."""

    backend_status = 400


class SessionRefused(Rejected):
    """The backend no longer knows the session."""
