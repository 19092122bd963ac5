"""What a URL of the gateway leads to."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from gateway.exchange.call import Handler


@dataclass(frozen=True, slots=True)
class Route:
    name: str
    """What follows `/mcp/`; empty for `/mcp` itself."""
    handler: Handler
    backend: str = "none"
    """The name of its backend, if it has just one."""
    forwarded_headers: tuple[str, ...] = ()
    """In lower case. With `authorization` among them, the backend judges the client's token."""
    metadata: Callable[[str], Awaitable[bytes | None]] | None = None
    """Fetches a well-known document from that backend."""
