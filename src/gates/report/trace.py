"""The sections of a trace: where the sides part, why, the logits, the error by layer, and each op's time."""

from gates.common.text import MISSING, counted, number, percent, quoted
from gates.report.document import Block, Chart, Line, Paragraph, Point, Section, Span, Table
from gates.results.trace import (
    ALL_LAYER_OPS,
    Breakpoint,
    LayerError,
    OpLocation,
    TokenScores,
    Trace,
    place_name,
)

CHARTED_OPS = ("attention", "down", "experts", "layer_output")


def trace_sections(trace: Trace, brief: bool, by_layer: bool = True) -> list[Section]:
    """On the screen the findings come last, next to the verdict."""
    findings = [
        Section("Where the sides part", _places(trace)),
        Section("Likely causes", [Paragraph(_cause(rank, trace)) for rank in range(len(trace["causes"]))]),
    ]
    evidence = [
        Section("Error by layer", _by_layer(trace, brief) if by_layer else []),
        Section("Logits", _logits(trace, brief)),
        Section("Time by op", _timings(trace)),
    ]
    if brief:
        return evidence[::-1] + findings
    return [*findings, *evidence, Section("Breakpoints around the first failure", _breakpoints(trace))]


def _cause(rank: int, trace: Trace) -> Line:
    return [Span("Or: " if rank else "Likely cause: ", "info"), trace["causes"][rank]["sentence"]]


def _place(place: OpLocation) -> str:
    return f"{place_name(place['op'], place['layer'])}, step {place['step']}"


def _places(trace: Trace) -> list[Block]:
    source = "the given token ids" if trace["prompt"] is None else f"prompt {trace['prompt']}"
    limits = ", ".join(f"{name}={value:g}" for name, value in trace["limits"].items())
    scope = f"{source} up to step {trace['step']}, {counted(trace['compared'], 'breakpoint')}, {limits}"
    if trace["isolated"]:
        scope += "; each op was given the reference's input"
    rows: list[list[Line]] = [["traced", scope], ["first difference", _difference(trace)]]
    failure = trace["first_failure"]
    rows.append(["first failure", failure["message"] if failure else "none"])
    for point in trace["breakpoints"] if failure else []:
        if failure and _place(point) == _place(failure):
            rows.append(["errors there", _errors(point)])
            rows += [
                [f"{side} there", f"sum {number(each['sum'])}, rms {number(each['rms'])}, {each['checksum']}"]
                for side, each in (("reference", point["reference"]), ("candidate", point["candidate"]))
            ]
    return [Table([], rows, "ll")]


def _difference(trace: Trace) -> str:
    found = trace["first_difference"]
    if found is None:
        return "none: every checksum is equal"
    # Nine digits tell any two fp32 values apart.
    reference, candidate = (
        "not finite" if value is None else f"{value:.9g}"
        for value in (found["reference_value"], found["candidate_value"])
    )
    withheld = found["reference_value"] is None and found["candidate_value"] is None
    values = "" if withheld else f": {reference} against {candidate}"
    return (
        f"{_place(found)}, position {found['position']}, column {found['column']}{values} "
        f"({found['differing_elements']:,} of {found['elements']:,} elements differ)"
    )


def _cosine(value: float | None) -> str:
    return MISSING if value is None else f"{value:.6f}"


def _errors(point: Breakpoint) -> str:
    return (
        f"cosine {_cosine(point['cosine'])}, relative L2 {number(point['relative_l2'])}, "
        f"max {number(point['max_abs_error'])}, mean {number(point['mean_abs_error'])}"
    )


def _by_layer(trace: Trace, brief: bool) -> list[Block]:
    layers: dict[int, dict[str, LayerError]] = {}
    others: list[str | Span] = []
    for error in trace["by_layer"]:
        if error["layer"] is None:
            others += [f", {error['op']} ", _error_cell(error, brief=False)]
        else:
            layers.setdefault(error["layer"], {})[error["op"]] = error
    if not trace["by_layer"] or trace["first_difference"] is None:
        return []
    seen = dict.fromkeys(op for errors in layers.values() for op in errors)
    ops = [op for op in ALL_LAYER_OPS if op in seen] + [op for op in seen if op not in ALL_LAYER_OPS]
    rows: list[list[Line]] = [
        [str(layer), *(_error_cell(errors[op], brief) if op in errors else "" for op in ops)]
        for layer, errors in layers.items()
    ]
    lines = {
        op: [
            Point(layer, value)
            for layer, errors in layers.items()
            if op in errors and (value := errors[op]["relative_l2"]) is not None
        ]
        for op in [op for op in CHARTED_OPS if op in seen] or ops
    }
    limit = trace["limits"].get("max_relative_l2")
    blocks: list[Block] = [Paragraph(["Largest relative L2 (* is past a limit)", *others])]
    if rows:
        chart = Chart("layer", "relative L2", lines, log_y=True, y_limit=("limit", limit) if limit else None)
        columns = ["layer", *(op.removeprefix("layer_") if brief else op for op in ops)]
        blocks = [chart, *blocks, Table(columns, rows, "r" * len(columns))]
    return blocks


def _error_cell(error: LayerError, brief: bool) -> Span:
    value = error["relative_l2"]
    if value is None:
        text = "NaN"
    else:
        text = f"{value:.{0 if brief else 1}e}".replace("e-0", "e-").replace("e+0", "e") if value else "0"
    return Span(text) if error["passed"] else Span(f"*{text}", "bad")


def _token(scores: TokenScores) -> list[str | Span]:
    if scores["text"] is None:
        return [f"id {scores['token']}"]
    return [Span(quoted(scores["text"]), "code"), Span(f" id {scores['token']}", "dim")]


def _score_row(label: str, scores: TokenScores) -> list[Line]:
    values = (scores["reference"], scores["candidate"], scores["residual"])
    return [label, _token(scores), *(f"{value:.4f}" for value in values)]


def _logits(trace: Trace, brief: bool) -> list[Block]:
    logits = trace["logits"]
    if logits is None:
        return []
    rows = [
        _score_row("reference's argmax", logits["reference_argmax"]),
        _score_row("candidate's argmax", logits["candidate_argmax"]),
    ]
    fit = (
        f"Correlation {_cosine(logits['correlation'])}; candidate = {logits['slope']:.5f} × reference "
        f"{'-' if logits['intercept'] < 0 else '+'} {abs(logits['intercept']):.5f} + residual."
    )
    largest = logits["largest_residuals"] if trace["first_difference"] else []
    listed: list[str | Span] = []
    for rank, scores in enumerate(largest):
        if brief:
            listed += [
                ", " if rank else "Largest residuals: ",
                _token(scores)[0],
                f" {scores['residual']:+.3g}",
            ]
        else:
            rows.append(_score_row("" if rank else "largest residuals", scores))
    columns = [f"logits at step {logits['step']}", "token", "reference", "candidate", "residual"]
    return [Table(columns, rows, "llrrr"), Paragraph(fit), *([Paragraph(listed)] if listed else [])]


def _timings(trace: Trace) -> list[Block]:
    sides = [{each["op"]: each for each in trace[side]["timings"]} for side in ("reference", "candidate")]
    rows: list[list[Line]] = []
    for op in sides[0] | sides[1]:
        rows.append([op])
        for timing in (side.get(op) for side in sides):
            rows[-1] += (
                [f"{timing['count']:,}", number(timing["mean_us"]), percent(timing["share"], 1)]
                if timing
                else [MISSING] * 3
            )
    columns = ["op", "reference calls", "mean µs", "share", "candidate calls", "mean µs", "share"]
    return [Table(columns, rows, "lrrrrrr")] if rows else []


def _breakpoints(trace: Trace) -> list[Block]:
    """The table of the breakpoints in the first failure's step and layer. result.json has all layers."""
    failure = trace["first_failure"]
    if failure is None:
        return []
    rows: list[list[Line]] = [
        [
            Span(place_name(point["op"], point["layer"]), "plain" if point["passed"] else "bad"),
            _cosine(point["cosine"]),
            *(number(point[key]) for key in ("relative_l2", "max_abs_error", "mean_abs_error")),
            *(
                f"{number(point['reference'][key])} / {number(point['candidate'][key])}"
                for key in ("sum", "rms")
            ),
            "equal" if point["reference"]["checksum"] == point["candidate"]["checksum"] else "differs",
        ]
        for point in trace["breakpoints"]
        if (point["step"], point["layer"]) == (failure["step"], failure["layer"])
    ]
    columns = ["op", "cosine", "relative L2", "max error", "mean error", "sums", "rms", "checksum"]
    return [Table(columns, rows, "lrrrrrrl")] if rows else []
