"""Rewrites the manual's generated tables from the code: python docs/generate.py

A page marks each with `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a key of `TABLES`.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from itertools import groupby, pairwise
from pathlib import Path

import yaml

from gates.checkpoint.families import FAMILIES
from gates.formats.registry import BUILT_IN, find_format
from gates.settings.gate import GATES
from gates.settings.run import Settings

DOCS = Path(__file__).parent
MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# Only the files under conf/ set these.
PRESET_KEYS = ("model.name", "prompts.name", "prompts.short", "prompts.max_new_tokens", "gate.name")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) + "\n"


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def docstrings(section: type) -> dict[str, str]:
    """The string that follows each field of a dataclass, or of one that it inherits from."""
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
        for each in reversed(section.__mro__[:-1])
        for definition in ast.parse(inspect.getsource(each)).body
        if isinstance(definition, ast.ClassDef)
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def setting_rows(section: object, prefix: str, seen: set[type]) -> Iterator[tuple[str, str, str]]:
    """Each key, default and meaning. Sections of one type, such as the three sides, are listed once."""
    assert is_dataclass(section)
    for field in fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        if key in PRESET_KEYS or type(value) in seen:
            continue
        if is_dataclass(value) and docstrings(type(value)):
            seen.add(type(value))
            yield from setting_rows(value, f"{key}.", seen)
        else:
            yield key, default_of(value), docstrings(type(section)).get(field.name, "")


def default_of(value: object) -> str:
    """As an override spells it, and empty where there is none."""
    if value in (None, [], {}) or is_dataclass(value):
        return ""
    return f"`[{','.join(value)}]`" if isinstance(value, list) else f"`{str(value).lower()}`"


def settings() -> str:
    rows = sorted(setting_rows(Settings(), "", set()), key=lambda row: "." in row[0])
    return "\n".join(
        f"### {section}\n\n"
        + table(("Setting", "Default", "Meaning"), ((f"`{key}`", *rest) for key, *rest in group))
        for section, group in groupby(rows, lambda row: row[0].split(".")[0] if "." in row[0] else "The run")
    )


def config_files(group: str) -> list[Path]:
    return sorted(DOCS.parent.glob(f"conf/{group}/*.yaml"))


def first_comment(file: Path) -> str:
    return file.read_text().partition("\n")[0].removeprefix("# ")


def gates() -> str:
    return f"`gate=` takes {quoted(GATES)}.\n"


def policies() -> str:
    rows = ((f"`{file.stem}`", first_comment(file)) for file in config_files("policy"))
    return table(("`policy=`", "What it runs"), rows)


def presets() -> str:
    paths = {file.stem: yaml.safe_load(file.read_text()).get("path") for file in config_files("model")}
    real = [(f"`{name}`", path) for name, path in paths.items() if path]
    random = quoted(name for name, path in paths.items() if not path)
    return table(("`model=`", "Weights"), [*real, (random, "Random weights in that shape, for timing")])


def formats() -> str:
    """A format is described by its own docstring, or else by the first line of its module's."""

    def row(name: str) -> tuple[str, str, str]:
        weight = find_format(name)
        text = inspect.getdoc(inspect.getmodule(weight)) or ""
        if not text.startswith(f"`{name}`"):
            text = weight.__doc__ or ""
        line = text.partition("\n")[0].removeprefix(f"`{name}`: ")
        return f"`{name}`", f"{weight.bits:g}", line[:1].upper() + line[1:]

    return table(("Format", "Bits", "Definition"), map(row, BUILT_IN))


def families() -> str:
    wrappers = sorted(family.wrapper for family in FAMILIES.values() if family.wrapper)
    return (
        f"The built-in engine runs these values of `model_type`: {quoted(FAMILIES)}.\n"
        f"It also runs the text decoder of {quoted(wrappers)}.\n"
    )


TABLES: dict[str, Callable[[], str]] = {
    each.__name__: each for each in (settings, gates, policies, presets, formats, families)
}


def generated(page: str) -> str:
    return MARKED.sub(lambda match: f"{match[1]}\n{TABLES[match[2]]()}\n{match[3]}", page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(generated(path.read_text(encoding="utf-8")), encoding="utf-8")
