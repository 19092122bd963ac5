"""Which of a call's notifications its client wants, and in what form."""

from gateway.exchange import Notification
from gateway.protocol import codec, names
from gateway.protocol.codec import Fields


def wanted_params(notification: Notification, meta: Fields, log_level: str | None) -> Fields | None:
    """`meta` is the request's, and holds the client's own progress token. None means unwanted."""
    params = notification.params
    if notification.method == names.PROGRESS:
        token = meta.get(names.PROGRESS_TOKEN)
        return {**params, names.PROGRESS_TOKEN: token} if token else None
    if notification.method == names.LOG and log_level:
        severity = names.SEVERITY.get(codec.text(params.get("level")) or "", -1)
        return params if severity >= names.SEVERITY[log_level] else None
    return params
