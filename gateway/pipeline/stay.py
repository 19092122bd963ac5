"""A conversation that the gateway holds for a client that has none of its own."""

import time
from dataclasses import dataclass

import msgspec

from gateway.exchange import Call, Conversation, Handler, Result


@dataclass(slots=True, eq=False)
class Stay:
    conversation: Conversation
    keep_until: float
    _calls: int = 0
    _leaving: bool = False

    async def run(self, handler: Handler, call: Call, idle_time: float) -> Result:
        self._calls += 1
        try:
            caller = msgspec.structs.replace(call.caller, conversation=self.conversation)
            return await handler.call(call.but(caller=caller))
        finally:
            self._calls -= 1
            self.keep_until = max(self.keep_until, time.monotonic() + idle_time)
            if self._leaving:
                self.leave()

    @property
    def has_expired(self) -> bool:
        return not self._calls and self.keep_until < time.monotonic()

    def leave(self) -> None:
        """Calls under way keep the session until they end."""
        self._leaving = True
        if not self._calls:
            self.conversation.end()
