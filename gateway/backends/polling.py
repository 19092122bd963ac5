"""What following a task takes in either era."""

from gateway.backends.server import Server
from gateway.exchange import TaskUpdate
from gateway.protocol import codec
from gateway.protocol.codec import Fields


def milliseconds(value: codec.Raw | None) -> int | None:
    number = codec.load(value) if value else None
    return int(min(max(number, 0), 2**53 - 1)) if isinstance(number, int | float) else None


def poll_interval(server: Server, suggested: codec.Raw | None) -> float:
    """What the server suggests, but never so long that waiting would count as its silence."""
    return min(max((milliseconds(suggested) or 500) / 1000, 0.02), server.settings.timeout / 2)


def task_update(task: Fields, ttl_field: str, poll_field: str) -> TaskUpdate:
    return TaskUpdate(
        codec.text(task.get("statusMessage")),
        milliseconds(task.get(ttl_field)),
        milliseconds(task.get(poll_field)),
    )
