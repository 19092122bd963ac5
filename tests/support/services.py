"""Real Valkey and nginx, on loopback."""

import asyncio
import socket

from .peers import installed
from .wire import eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Service:
    """A context manager. `stop` and `start` restart it, with no memory, on the same port."""

    def __init__(self):
        self.port = free_port()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        self.process = await asyncio.create_subprocess_exec(
            *self.command(), stdout=asyncio.subprocess.DEVNULL
        )
        await eventually(self._listens, f"{self.command()[0]} starts")

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    async def stop(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()


class Valkey(Service):
    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def command(self):
        return [installed("bin/valkey-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
