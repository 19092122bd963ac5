"""docs/compatibility.md must say of each revision what the gateway believes of it."""

import re
from dataclasses import asdict

from gateway.protocol.revisions import REVISIONS
from tests.support.wire import ROOT


def test_the_documented_table_is_the_gateways():
    page = (ROOT / "docs/compatibility.md").read_text("utf-8")
    table = re.search(r"^\| Feature .*?\n\n", page, re.MULTILINE | re.DOTALL)[0]
    heading, _, *rows = [
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.strip().split("\n")
    ]
    documented = {
        name: {"name": name} | {row[1]: {"yes": True, "": False}[row[column]] for row in rows}
        for column, name in enumerate(heading[2:], start=2)
    }
    assert documented == {name: asdict(revision) for name, revision in REVISIONS.items()}
