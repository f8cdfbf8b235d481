"""Jobs -> JUnit XML, with one test case for each run."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gates.common.text import one_line, visible
from gates.report import outcome
from gates.results.result import NamedResult, Result


def to_junit(jobs: Sequence[NamedResult]) -> str:
    cases = [_case(job) for job in jobs]
    totals = {
        "name": "gates",
        "tests": str(len(cases)),
        "failures": str(sum(case.find("failure") is not None for case in cases)),
        "errors": str(sum(case.find("error") is not None for case in cases)),
        "time": f"{sum(job.result.get('seconds', 0) for job in jobs):.3f}",
    }
    root = Element("testsuites", totals)
    # Jenkins's schema has these two on a suite, and forbids them on the root.
    suite = SubElement(root, "testsuite", totals)
    suite.set("skipped", str(sum(case.find("skipped") is not None for case in cases)))
    if dates := [job.result["date"] for job in jobs if "date" in job.result]:
        suite.set("timestamp", one_line(max(dates)).removesuffix("Z"))
    suite.extend(cases)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _case(job: NamedResult) -> Element:
    result = job.result
    case = Element(
        "testcase",
        classname=one_line(f"gates.{result['mode']}"),
        name=one_line(job.name),
        time=f"{result.get('seconds', 0):.3f}",
    )
    label, details = outcome.outcome(result).text, visible(_details(result))
    message = one_line(f"{label}: {result['summary']}")
    if result["verdict"] == "error":
        SubElement(case, "error", type=label, message=message).text = details
    elif not outcome.meets_expectation(result):
        SubElement(case, "failure", type=label, message=message).text = details
    elif result["mode"] != "gate":
        SubElement(case, "skipped", message=f"A {result['mode']} is not a gate. {message}")
    SubElement(case, "system-out").text = details
    return case


def _details(result: Result) -> str:
    lines = [outcome.title(result), f"{outcome.outcome(result).text}: {outcome.headline(result)}"]
    lines += [result["summary"], *(f"Warning: {each}" for each in result.get("warnings", []))]
    lines += result["notes"]
    for name, check in outcome.checks(result).items():
        lines.append(f"{name}: {check['summary']}")
        lines += [f"  {found['name']}: {found['summary']}" for found in check.get("differences", [])]
    if "explanation" in result:
        lines.append(result["explanation"]["sentence"])
        lines += [step["command"] for step in result["explanation"]["next_steps"]]
    if "error" in result and "traceback" in result["error"]:
        lines.append(result["error"]["traceback"])
    return "\n".join(lines)
