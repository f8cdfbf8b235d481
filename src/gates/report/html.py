"""A document -> one HTML file, with no script and nothing to fetch."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from gates.common.text import number, visible
from gates.report.document import Chart, Document, spans
from gates.results.check import SideName
from gates.results.result import PromptResult


def to_html(document: Document) -> str:
    environment = Environment(
        loader=PackageLoader("gates.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(spans=spans, svg=_svg, parts=_parts, number=number)
    environment.filters["kind"] = lambda block: type(block).__name__
    return visible(environment.get_template("report.html").render(document=document))


def _svg(chart: Chart) -> Markup:
    from gates.report.charts import to_svg  # matplotlib is slow to import, and many reports have no chart

    return Markup(to_svg(chart))


def _parts(prompt: PromptResult, side: SideName) -> tuple[str, str, str]:
    """One side's text as what both share, the token at which they part, and what follows."""
    whole = prompt["baseline_text"] if side == "baseline" else prompt["candidate_text"]
    found = prompt["divergence"]
    if found is None:
        return whole, "", ""
    shared = prompt["shared_text"] if whole.startswith(prompt["shared_text"]) else ""
    rest = whole[len(shared) :]
    token = (found["baseline_text"] if side == "baseline" else found["candidate_text"]) or ""
    # Decoded alone, a token may lose its leading space, or be only a part of a character.
    length = len(token) if rest.startswith(token) else len(token) + 1 if rest[1:].startswith(token) else 1
    return shared, rest[:length], rest[length:]
