"""The manual agrees with the code: its links and commands work, and its tables are current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from support.commands import validated_jobs

from gates.config.schema import type_of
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
    """The arguments of each `gates` run in a code block. `merge` takes folders, and composes nothing."""
    scripts = [each.content for each in blocks(page) if each.type == "fence" and each.info != "python"]
    lines = "".join(scripts).replace("\\\n", " ")
    found = re.findall(
        r"^ *(?:\$ )?(?:\w+=\S+ )?(?:python -m )?gates (?!merge|--help|--cfg)(.*)", lines, re.MULTILINE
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


def test_the_names_for_gate_allow_are_those_of_the_code():
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/allow.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", "".join(cells))) == sorted(set(NAMES))


def test_the_generated_tables_are_current():
    generator = runpy.run_path(str(ROOT / "docs/generate.py"))
    texts = {page.name: page.read_text() for page in PAGES}
    stale = [name for name, text in texts.items() if generator["generated"](text) != text]
    assert stale == [], "Run: python docs/generate.py"
    assert {name for _, name, _ in generator["MARKED"].findall("".join(texts.values()))} == set(
        generator["TABLES"]
    )


def test_every_setting_has_a_meaning():
    unexplained = re.findall(
        r"^\| `(\S+)` \|.*\|  \|$", (ROOT / "docs/settings.md").read_text(), re.MULTILINE
    )
    assert unexplained == [], "Give each a docstring, and run: python docs/generate.py"


def test_every_setting_that_a_page_names_exists():
    """Those in prose and tables too, where no command is composed."""
    sections = "policy|baseline|incumbent|model|prompts|generation|gate|trace|search|export|rank"
    for page in PAGES:
        if page.name != "CHANGELOG.md":
            for key in re.findall(rf"[`' ]((?:{sections})(?:\.\w+)+)[=`]", page.read_text()):
                if key.rpartition(".")[2] not in ("json", "py"):
                    type_of(key.split("."))


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_page_that_the_code_names_exists():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob(".github/workflows/*")]
    named = {name for file in files for name in re.findall(r"docs/\w+\.md", file.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []
