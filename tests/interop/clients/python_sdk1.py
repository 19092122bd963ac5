"""A client on the Python SDK 1.x. Usage: python_sdk1.py http|sse URL REQUESTS. Prints the results as JSON."""

import asyncio
import json
import sys

from mcp import ClientSession, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client


async def elicit(context, params):
    field = next(iter(params.requestedSchema["properties"]))
    return types.ElicitResult(action="accept", content={field: "from the user"})


async def sample(context, params):
    content = types.TextContent(type="text", text="from the model")
    return types.CreateMessageResult(role="assistant", model="none", content=content)


async def main(transport, url, requests):
    connect = {"http": streamable_http_client, "sse": sse_client}[transport]
    async with (
        connect(url) as (read, write, *_),
        ClientSession(read, write, elicitation_callback=elicit, sampling_callback=sample) as session,
    ):
        await session.initialize()
        send = {
            "tools/list": session.list_tools,
            "tools/call": session.call_tool,
            "resources/read": session.read_resource,
            "prompts/get": session.get_prompt,
        }
        results = [await send[method](**params) for method, params in json.loads(requests)]
    print(json.dumps([result.model_dump(mode="json", exclude_none=True) for result in results]))


asyncio.run(main(*sys.argv[1:]))
