"""A server on the Python SDK 1.x. Its argument is the transport: http, stateless, sse or stdio."""

import socket
import sys

import uvicorn
from mcp.server.fastmcp import Context, FastMCP
from mcp.types import SamplingMessage, TextContent
from pydantic import BaseModel

stateless = sys.argv[1] == "stateless"
server = FastMCP("python-sdk1", log_level="WARNING", stateless_http=stateless, json_response=stateless)


class User(BaseModel):
    username: str


@server.tool()
def greet(name: str) -> str:
    return f"Hello, {name}!"


@server.tool()
async def test_elicitation(message: str, ctx: Context) -> str:
    answer = await ctx.elicit(message, User)
    return answer.data.username


@server.tool()
async def test_sampling(prompt: str, ctx: Context) -> str:
    message = SamplingMessage(role="user", content=TextContent(type="text", text=prompt))
    answer = await ctx.session.create_message([message], max_tokens=100)
    return answer.content.text


@server.resource("test://static-text")
def static_text() -> str:
    return "This is the content of the static text resource."


@server.prompt()
def test_simple_prompt() -> str:
    return "This is a simple prompt for testing."


if sys.argv[1] == "stdio":
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
