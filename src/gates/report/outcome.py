"""The words for a result's outcome, which every report shares. Only a gate reads as promoted."""

from typing import Any, cast

from gates.common.text import counted
from gates.report.document import Span, Style
from gates.results import check as check_results
from gates.results.result import Result, SideResult, checks_of, exit_code

STYLES: dict[str, Style] = {
    "promote": "good",
    "reject": "bad",
    "inconclusive": "warn",
    "aligned": "info",
    "diverged": "bad",
    "found": "info",
    "not found": "bad",
    "passed": "info",
    "failed": "bad",
    "ranked": "info",
    "error": "warn",
}
MODE_WORDS = {
    "trace": {"promote": "aligned", "reject": "diverged"},
    "selfcheck": {"promote": "passed", "reject": "failed"},
    "search": {"promote": "found", "reject": "not found"},
}


def checks(result: Result) -> dict[str, dict[str, Any]]:
    """The checks that ran, with whatever keys each has. For a search, those of its confirmation."""
    confirmation = result["search"]["confirmation"] if "search" in result else None
    return cast(dict[str, dict[str, Any]], checks_of(result | confirmation if confirmation else result))


def failed_checks(result: Result) -> dict[str, dict[str, Any]]:
    return {name: check for name, check in checks(result).items() if check["decides"] and not check["passed"]}


def check_status(check: dict[str, Any]) -> Span:
    if not check["decides"]:
        return Span("info", "dim")
    if check["passed"]:
        return Span("pass", "good")
    return Span("unsure", "warn") if check.get("inconclusive") else Span("FAIL", "bad")


def is_inconclusive(result: Result) -> bool:
    """Some check had too little evidence, and no check rejects."""
    return check_results.is_inconclusive(checks(result))


def verdict_word(result: Result) -> str:
    if is_inconclusive(result):
        return "inconclusive"
    return MODE_WORDS.get(result["mode"], {}).get(result["verdict"], result["verdict"])


def outcome(result: Result) -> Span:
    word = verdict_word(result)
    label = word.upper()
    if word == "error":
        label = "BAD INPUT" if exit_code(result) == 2 else "FAULT"
    elif result["mode"] in ("trace", "selfcheck"):
        label = f"{result['mode'].upper()} {label}"
    elif result["mode"] == "search":
        label = f"POLICY {label}"
    elif result.get("control") and word != "ranked":
        label += " (control)"
    if word != "error" and expects_rejection(result):
        met = meets_expectation(result)
        return Span(label + (" (expected)" if met else " (unexpected)"), "info" if met else "bad")
    return Span(label, STYLES[word])


def expects_rejection(result: Result) -> bool:
    return result["config"].get("expect") == "reject"


def meets_expectation(result: Result) -> bool:
    expected = ["reject"] if expects_rejection(result) else ["promote", "ranked"]
    return result["verdict"] in expected and not is_inconclusive(result)


def job_exit_code(result: Result) -> int:
    return exit_code(result) if result["verdict"] == "error" else int(not meets_expectation(result))


def setting(result: Result, section: str, key: str) -> str | None:
    """A value of the result's config as text. The config of an error may be empty."""
    values = result["config"].get(section)
    value = values.get(key) if isinstance(values, dict) else None
    return None if value is None else str(value)


def policy_name(result: Result) -> str | None:
    if result["mode"] == "search":
        return "search"  # it judges its own mixes, and never the policy of its config
    return result["candidate"]["policy"] if "candidate" in result else setting(result, "policy", "name")


def baseline_name(result: Result) -> str | None:
    return result["baseline"]["policy"] if "baseline" in result else setting(result, "baseline", "name")


def model_name(result: Result) -> str | None:
    if "model" in result:
        return result["model"]["name"]
    return setting(result, "model", "path") or setting(result, "model", "name")


def has_random_weights(result: Result) -> bool:
    return "model" in result and result["model"]["random"]


def _side_title(side: SideResult) -> str:
    """The side's name, with its server or its arithmetic where the name alone would hide them."""
    name, ran = side["policy"], side.get("arithmetic")
    if server := side.get("server"):
        return f"{name} ({' '.join(filter(None, (server['kind'], server['version'])))})"
    if ran is None:
        return name
    as_stored = any(placed["requested"] == "bf16" != placed["format"] for placed in side["placements"])
    if not (as_stored or "+checkpoint=" in name or {ran["activations"], ran["kv_cache"]} != {"bf16"}):
        return name
    name = "as stored" if name == "bf16" else name.removeprefix("bf16+checkpoint=")
    return f"{name} ({ran['weights']} weights, {ran['activations']} activations, {ran['kv_cache']} cache)"


def title(result: Result) -> str:
    policy, baseline, model = policy_name(result), baseline_name(result), model_name(result)
    if not (policy and baseline) or model is None:
        return "gates"
    if result["mode"] == "selfcheck":
        server = _side_title(result["candidate"]) if "candidate" in result else policy
        return f"{server} against itself on {model}"
    if result["mode"] != "search" and "candidate" in result:
        policy, baseline = _side_title(result["candidate"]), _side_title(result["baseline"])
    return (
        f"{policy} against {baseline}"
        + f" on {model}" * bool(model)
        + (" (random weights)" * has_random_weights(result))
    )


def headline(result: Result) -> str:
    if result["verdict"] == "error":
        return f"no verdict (exit {exit_code(result)})"
    device = result.get("device", "an unknown device")
    if result["mode"] in ("trace", "rank"):
        return f"on {device}; a {result['mode']} is not a gate"
    if (tasks := result["gates"].get("tasks")) and setting(result, "gate", "name") == "tasks":
        line = f"{counted(tasks['prompts'], 'prompt')} scored on {device}"
    elif result["mode"] != "search":
        line = f"{counted(result.get('tokens_compared', 0), 'token')} compared on {device}"
    elif "tokens_compared" in result:
        line = f"by a search on {device}, {counted(result['tokens_compared'], 'held-out token')} compared"
    else:
        line = f"by a search on {device}"
    if longest := result.get("longest_context"):
        line += f", context up to {longest:,}"
    if allowed := [name for check in checks(result).values() for name in check.get("allowed", [])]:
        line += f", allowing {', '.join(dict.fromkeys(allowed))}"
    return line
