"""Gate runs between chat endpoints on loopback that give only text, as a hosted API does."""

import json
import re

from gates.launch.modes import run
from gates.results.schema import validate
from support.planted import settings_for
from support.stand_in import Refusal, StandIn

_OPENAI_FIELDS = {"model", "messages", "temperature", "max_tokens", "tools", "response_format", "stop"}


class Endpoint(StandIn):
    """Answers "Double N." with 2N, unless N is in `wrong`. `reply(N)` may give the message instead."""

    owner = "a company"
    hidden = ("/health",)
    wrong = ()
    cut = ()
    tokens = 10

    def __init__(self, **changes):
        self.listen(**changes)

    def reply(self, number):
        return {"content": f"That makes {2 * number + (number in self.wrong)}."}

    def at_v1_chat_completions(self, body):
        if unknown := body.keys() - _OPENAI_FIELDS:
            raise Refusal(400, f"Unrecognized request argument: {unknown}")
        number = int(re.search(r"\d+", body["messages"][-1]["content"])[0])
        choice = {"message": self.reply(number), "finish_reason": "length" if number in self.cut else "stop"}
        return {"choices": [choice], "usage": {"completion_tokens": self.tokens}}


def doubles(count):
    return [{"prompt": f"Double {number}.", "expected": 2 * number} for number in range(count)]


def write_tasks(folder, records):
    (path := folder / "tasks.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def run_tasks(folder, records, baseline, candidate, model="no/such-model", **overrides):
    """Each side is an endpoint, or None for the weights of `model`."""
    defaults = {
        "gate__name": "tasks",
        "prompts__file": str(write_tasks(folder, records)),
        "prompts__chat": True,
    }
    for key, side in (("baseline", baseline), ("policy", candidate)):
        defaults[f"{key}__server__url"] = side and side.url
    return validate(run(settings_for(model, **defaults | overrides), folder))
