"""The manual's links lead somewhere, and its examples of settings are valid."""

import re
from pathlib import Path

import pytest
import trustme
import yaml

from gateway.config import Settings, load

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_names_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_examples_of_settings_are_valid(tmp_path, monkeypatch):
    blocks = [b for page in PAGES for b in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    examples = [block for block in blocks if yaml.safe_load(block).keys() <= Settings.model_fields.keys()]
    assert len(examples) >= len(blocks) - 1  # the other is for Helm
    pem = trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem
    for example in examples:
        for name in re.findall(r"\$\{(\w+)\}", example):
            monkeypatch.setenv(name, "a-value-that-is-long-enough-for-a-key")
        for name in re.findall(r"\w+\.(?:pem|key)", example):
            pem.write_to_path(tmp_path / name)
        settings = {"backends": {"docs": {"url": "http://127.0.0.1:3001/mcp"}}} | yaml.safe_load(example)
        (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(settings))
        assert load(tmp_path / "gateway.yaml", {}).backends
