"""A conversation that the gateway holds for a client that has none of its own."""

import asyncio

import msgspec

from gateway.exchange import Call, Conversation, Handler, Result


class Stay:
    """It ends when no call has used it for `idle_time` seconds."""

    def __init__(self, idle_time: float, *, pinned: bool = False) -> None:
        self.conversation = Conversation(pinned=pinned)
        self._idle_time = idle_time
        self._calls = 0
        self._expiry = self._start_expiry()
        self.conversation.on_end(self, lambda: self._expiry.cancel())

    def _start_expiry(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._idle_time, self.conversation.end)

    async def run(self, handler: Handler, call: Call) -> Result:
        self._calls += 1
        self._expiry.cancel()
        try:
            caller = msgspec.structs.replace(call.caller, conversation=self.conversation)
            return await handler.call(call.but(caller=caller))
        finally:
            self._calls -= 1
            if not self._calls and not self.conversation.ended:
                self._expiry = self._start_expiry()
