"""The manual agrees with the code: its links lead somewhere, and its commands and names are real."""

import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from support.commands import validated_jobs

from gates.results.artifact import NAMES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = blocks(page)
    titles = [tokens[index + 1].content for index, each in enumerate(tokens) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    inline = [child for block in blocks(page) for child in block.children or ()]
    links = [
        each.attrs.get("href") or each.attrs["src"] for each in inline if each.type in ("link_open", "image")
    ]
    broken = []
    for link in (link for link in links if "://" not in link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def commands(page):
    """The arguments of each `gates` run in a shell block. `merge` takes folders, and composes nothing."""
    scripts = [each.content for each in blocks(page) if each.type == "fence" and each.info != "python"]
    lines = "".join(scripts).replace("\\\n", " ")
    found = re.findall(
        r"^(?:\$ )?(?:\w+=\S+ )?(?:python -m )?gates (?!merge|--help|--cfg)(.*)", lines, re.MULTILINE
    )
    return [shlex.join(shlex.split(each, comments=True)) for each in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text("# A `b.c`\n\n[1](#a-bc) [2](a.md#gone) ![3](gone.png)")
    assert broken_links(page) == ["a.md#gone", "gone.png"]


@pytest.mark.slow
@pytest.mark.parametrize("command", sorted({each for page in PAGES for each in commands(page)}))
def test_every_command_gives_valid_settings(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert validated_jobs(command, monkeypatch)


def test_every_name_for_gate_allow_is_explained():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in NAMES if f"`{name}`" not in manual] == []
