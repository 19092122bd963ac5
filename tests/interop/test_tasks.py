"""Tools that run as tasks, for SDK clients with either kind of tasks and with none."""

import asyncio

import pytest

from tests.interop.sdk import CLIENTS, call
from tests.support import peers, text_of

pytestmark = pytest.mark.interop

EVERY_KIND = ["typescript1-tasks", "typescript2-tasks", "python2-modern", "python2-legacy"]


async def results_for_every_kind(gateway, request):
    runs = await asyncio.gather(
        *(CLIENTS[kind](gateway.url, [("tools/list", {}), request]) for kind in EVERY_KIND)
    )
    return {kind: text_of(result) for kind, (_, result) in zip(EVERY_KIND, runs, strict=True)}


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_a_task_only_tool_asks_and_reports(lab, transport):
    gateway = await lab.gateway({"main": lab.peer(peers.everything(transport))})
    research = call("simulate-research-query", topic="tides", ambiguous=True)
    for kind, report in (await results_for_every_kind(gateway, research)).items():
        assert report.startswith("# Research Report: tides (from the user)"), kind


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_questions_before_and_during_a_task(lab, era):
    gateway = await lab.gateway({"main": lab.peer(peers.typescript_server(era))})
    for tool in ("test_tool_with_task", "multi_input"):
        for kind, text in (await results_for_every_kind(gateway, call(tool))).items():
            assert "from the user" in text, (tool, kind)
