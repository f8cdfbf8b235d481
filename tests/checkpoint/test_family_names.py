"""A family is one file in `families/`, and no other code goes by its name."""

import ast
import re
from pathlib import Path

import pytest

import gates
from gates.checkpoint.families import FAMILIES, WRAPPERS

PACKAGE = Path(gates.__file__).parent
NAMES = {
    *FAMILIES,
    *WRAPPERS,
    *(n for each in FAMILIES.values() for n in (*each.gguf.names, *each.apr_names)),
}
NAMES |= {re.match("[a-z]+", name)[0] for name in NAMES}
# GGUF names its kinds of tokenizer after models, but a file of any family may have any of them.
EXEMPT = ("checkpoint/families/", "checkpoint/gguf/tokenizer.py")


def families_named(source):
    """By a string or an import. Comments, and words within a longer text, do not count."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant):
            found.add(node.value)
        elif isinstance(node, ast.ImportFrom) and ".families" in node.module:
            found |= {node.module.rpartition(".")[2], *(alias.name for alias in node.names)}
    return found & NAMES


@pytest.mark.parametrize(
    "source",
    ["family == 'qwen3moe'", "family.startswith('gemma')", "from gates.checkpoint.families import phi3"],
)
def test_a_planted_name_is_found(source):
    assert families_named(source)


@pytest.mark.slow
def test_no_other_file_names_a_family():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    named = {name: families_named(path.read_text()) for name, path in files.items()}
    assert {name: found for name, found in named.items() if found and not name.startswith(EXEMPT)} == {}
