"""What a stored result must hold to be believed. `python -m gates.results.schema` prints its JSON Schema."""

import json
from collections.abc import Iterator
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError, with_config

from gates.results.check import Check
from gates.results.result import SCHEMA_VERSION, Gates, Result, failures, promotes
from gates.results.search import Confirmation, Search

_RESULT = TypeAdapter(with_config(strict=True, allow_inf_nan=False, use_attribute_docstrings=True)(Result))
_RESULT.rebuild(_types_namespace={"Search": Search})
_CHECKS = TypeAdapter(dict[str, Check])
_OF_A_GATE = ("model", "baseline", "candidate", "device", "control", "tokens_compared", "versions", "prompts")


def validate(result: Any) -> Result:
    """`result` itself, unknown keys and all. Raises ValueError if it is not a whole result."""
    if not isinstance(result, dict) or result.get("schema_version") != SCHEMA_VERSION:
        raise ValueError(f"it is not a result with schema_version {SCHEMA_VERSION}")
    try:
        _RESULT.validate_python(result)
        unknown = result["gates"].keys() - Gates.__annotations__.keys()
        _CHECKS.validate_python({name: result["gates"][name] for name in unknown}, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        keys = [key for key in map(str, first["loc"]) if not key[:1].isupper()]  # a union adds a type's name
        raise ValueError(f"its '{'.'.join(keys)}' is not valid: {first['msg']}") from None
    if problem := next(_contradictions(cast(Result, result)), None):
        raise ValueError(problem)
    return cast(Result, result)


def _contradictions(result: Result) -> Iterator[str]:
    promoted = result["verdict"] == "promote"
    if result["mode"] == "gate" and result["verdict"] != "error":
        logged = result.get("candidate", {"device": ""})["device"] == "file"  # which lists no prompts
        missing: tuple[object, ...] = (None,) if logged else (None, [])
        yield from (f"it has no '{key}'" for key in _OF_A_GATE if result.get(key) in missing)
        yield from _gate_contradictions(result)
    if (
        result["mode"] == "selfcheck"
        and promoted
        and (failures(result["gates"]) or "paths" not in result["gates"])
    ):
        yield "it says promote, but its checks do not"
    if (trace := result.get("trace")) and trace["aligned"] != promoted:
        yield "its verdict is not that of its trace"
    ranking = {result["mode"] == "rank", result["verdict"] == "ranked", "rank" in result}
    if result["verdict"] != "error" and len(ranking) > 1:
        yield "its mode and its verdict are not both those of a ranking"
    if search := result.get("search"):
        confirmation, winner = search["confirmation"], search["winner"]
        if promoted != bool(winner and confirmation and confirmation["verdict"] == "promote"):
            yield "its verdict is not that of its winner's confirmation"
        if winner and winner["trial"] not in range(len(search["trials"])):
            yield "its winner is none of its trials"
        if confirmation:
            yield from _gate_contradictions(confirmation)


def _gate_contradictions(run: Result | Confirmation) -> Iterator[str]:
    if run["verdict"] == "promote" and not promotes(run["gates"]):
        yield "it says promote, but its checks do not"
    found = {index: each["divergence"] for index, each in enumerate(run["prompts"]) if each["divergence"]}
    if any(divergence["prompt"] != index for index, divergence in found.items()):
        yield "it lists a divergence under another prompt"
    tokens = run["gates"].get("tokens")
    if tokens and tokens["first_divergence"] != next(iter(found.values()), None):
        yield "its first divergence is not that of its prompts"


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | _RESULT.json_schema()


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
