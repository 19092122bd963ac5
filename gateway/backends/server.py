"""What all the parts of one backend know about its server."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.config import BackendSettings, Limits
from gateway.protocol.errors import BackendFailure, Interrupted


@dataclass(slots=True)
class Server:
    name: str
    settings: BackendSettings
    limits: Limits
    on_change: Callable[[str], None]
    """Told the method of each change notification."""
    may_have_changed: bool = False
    """A session or a process was lost, so the server may have been replaced by another version."""

    def __str__(self) -> str:
        return f"Backend '{self.name}'"

    def interrupted(self, what: str) -> Interrupted:
        return Interrupted(f"{self} {what} before it answered; the outcome of the request is unknown")

    def too_large(self) -> BackendFailure:
        size = self.limits.max_response_size
        return BackendFailure(f"{self} sent a message of more than {size} bytes (limits.max_response_size)")
