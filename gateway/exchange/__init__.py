"""The one model that both sides translate to: a Call goes down; events and one Result come back."""

from gateway.exchange.call import Call, Handler, Result, Served, ToolFacts
from gateway.exchange.caller import ANONYMOUS, Caller, Client, Conversation, Identity
from gateway.exchange.events import NOBODY, Ask, Event, Notification, Sink, TaskUpdate

__all__ = [
    "ANONYMOUS",
    "NOBODY",
    "Ask",
    "Call",
    "Caller",
    "Client",
    "Conversation",
    "Event",
    "Handler",
    "Identity",
    "Notification",
    "Result",
    "Served",
    "Sink",
    "TaskUpdate",
    "ToolFacts",
]
