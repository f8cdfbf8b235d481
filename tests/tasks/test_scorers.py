import json
import socket

import pytest

from gates.chat.parsing import calls_in
from gates.common.errors import InputError
from gates.engines.server.chat import ChatReply, ToolCall
from gates.prompts import Prompt, Request
from gates.tasks.answers import Answer, replied
from gates.tasks.scoring import tasks_of

WEATHER = {"name": "weather", "arguments": {"city": "Lima", "days": 1}}
PERSON = {"type": "object", "properties": {"age": {"$ref": "#/$defs/age"}}, "required": ["age"]}
PERSON |= {"$defs": {"age": {"type": "integer"}}}


def task(expected, scorer="auto", **fields):
    (found,) = tasks_of([Prompt([], "", Request("a file, line 1", "?", expected=expected, **fields))], scorer)
    return found


@pytest.mark.parametrize(
    ("expected", "scorer", "right", "wrong"),
    [
        ("New York", "exact", ["new  york.", '"New York"', "**NEW YORK**"], ["Not New York", "York", ""]),
        ("C++", "exact", ["c++"], ["C"]),
        ("007", "exact", ["007"], ["7"]),
        ("[1, 2, 3]", "exact", ["[1, 2, 3]"], ["3"]),
        (["UK", "Britain"], "exact", ["uk", "Britain."], ["UK, Britain"]),
        ('["UK", "Britain"]', "exact", ["uk"], ["France"]),
        (False, "exact", ["False."], ["true", "0"]),
        (0, "number", ["It is 0.", "0.0"], ["", "none", "10", "0.5"]),
        (
            1234,
            "number",
            ["5 + 1229 = 1,234.", r"\boxed{1{,}234}", "$1234.00"],
            ["1234, or 5", "-1234", "1.234"],
        ),
        ("−７", "number", ["-7", "－７"], ["7"]),
        ("$12.50", "number", ["It costs 12.5"], ["12"]),
        ("1,234", "number", ["1234"], ["234"]),
        (5, "number", ["pages 3-5", "1,2,5", "(8)-5"], ["-5", "x = −5", ".5"]),
        ("-2.5", "number", ["It is −2.50", "-$2.5", "-25e-1"], ["2.5", "-2.51"]),
        (0.10000000149, "number", ["0.1"], ["0.11"]),
        (10**20 + 1, "number", [str(10**20 + 1)], [str(10**20)]),
        (
            "B",
            "choice",
            ["B", "b", "(B) Lima", "**B**", "A is wrong. The answer is B.", "I think B fits", "A cat, so B"],
            ["A", "A or B", "A. x\nB. y", "B. No, the answer is: C", "Bolivia", "", "The answer is a bee"],
        ),
        ("A", "choice", ["A", "A) Oslo", "A is right", "Answer: A"], ["A dog", "B"]),
        (
            PERSON,
            "json_schema",
            ['{"age": 3}', '```json\n{"age": 3}\n```'],
            ['{"age": "3"}', "{}", 'Here: {"age": 3}', ""],
        ),
        (json.dumps(PERSON), "json_schema", ['{"age": 3}'], ["3"]),
    ],
)
def test_auto_takes_the_scorer_that_fits_what_is_expected(expected, scorer, right, wrong):
    found = task(expected)
    assert found.scorer == scorer
    assert [text for text in (*right, *wrong) if found.test(Answer(text))] == right


def test_a_named_scorer_wins_over_auto():
    assert task(42).test(Answer("It is 42"))
    assert not task(42, "exact").test(Answer("It is 42"))


def test_a_fence_is_wrong_where_the_request_asked_for_json():
    found = task(PERSON, parameters={"response_format": {"type": "json_object"}})
    assert [found.test(Answer(text)) for text in ('{"age": 3}', '```\n{"age": 3}\n```')] == [True, False]


@pytest.mark.parametrize(
    "expected",
    [
        WEATHER,
        [WEATHER],
        json.dumps(WEATHER),
        {"function": WEATHER | {"arguments": '{"city":"Lima","days":1}'}},
    ],
)
def test_a_tool_call_needs_its_name_and_its_arguments(expected):
    def is_right(*calls):
        return task(expected).test(Answer("", [ToolCall(*call) for call in calls]))

    call = "weather", '{"days": 1.0, "city": "Lima"}'
    assert is_right(call)
    assert not is_right()
    assert not is_right(call, call)
    assert not is_right(("time", call[1]))
    for arguments in ('{"city": "Oslo", "days": 1}', '{"city": "Lima", "days": true}', '{"city": "Lima"', ""):
        assert not is_right(("weather", arguments))


def test_several_calls_count_in_any_order_and_a_bare_name_takes_any_arguments():
    calls = [ToolCall("weather", json.dumps(WEATHER["arguments"])), ToolCall("weather", '{"city": "Oslo"}')]
    found = task([{"name": "weather"}, WEATHER])
    assert [found.test(Answer("", each)) for each in (calls, calls[::-1], calls[1:] * 2)] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>\n{json.dumps(WEATHER)}\n</tool_call>",
        '{"name": "weather", "parameters": {"city": "Lima", "days": 1}}',
        "<function=weather>\n<parameter=city>\nLima\n</parameter>\n<parameter=days>\n1\n</parameter>\n</function>",
    ],
)
def test_a_call_in_generated_text_counts_and_one_that_a_server_left_in_its_content_does_not(text):
    assert task(WEATHER).test(Answer(text, list(calls_in(text))))
    assert not task(WEATHER).test(replied(ChatReply(content=text)))


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("<think>It may be 4.</think> 5", "5"),
        ("It may be 4.</think>5", "5"),
        ("<think>It may be 4", ""),
        ("<|channel|>analysis<|message|>4<|end|><|start|>assistant<|channel|>final<|message|>5", "5"),
        ("<|channel|>analysis<|message|>4", ""),
    ],
)
def test_reasoning_is_no_answer(content, text):
    assert replied(ChatReply(content=content)).text == text


@pytest.mark.parametrize(
    ("expected", "scorer"),
    [
        ({"city": "Lima"}, "auto"),
        ({"type": "cat"}, "auto"),
        ({"type": "object", "name": "Ann"}, "tool_call"),
        ("{'name': 'weather'}", "auto"),
        ([1, 2], "auto"),
        *((cell, "auto") for cell in ("3,5", "1.234,5", "1\xa0234", "(7)", "7-", "#DIV/0!")),
        ("Lima", "number"),
        ("Lima", "choice"),
        (WEATHER, "exact"),
    ],
)
def test_what_cannot_be_scored_is_refused(expected, scorer):
    with pytest.raises(InputError, match=r"a file, line 1 expects .* but the scorer \w+ takes"):
        task(expected, scorer)


def test_a_reference_to_another_document_is_refused_and_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        elsewhere = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/age.json"}
        for schema in (elsewhere, {"properties": {"age": elsewhere}}):
            with pytest.raises(InputError, match="another document"):
                task(schema)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_users_function_gets_the_answer_and_what_is_expected():
    found = task("im", "operator.contains")
    assert [found.test(Answer(text)) for text in ("Lima", "Oslo")] == [True, False]
    with pytest.raises(InputError, match="returned 'Limaim'"):
        task("im", "operator:concat").test(Answer("Lima"))
    with pytest.raises(InputError, match="raised TypeError"):
        task(3, "operator.contains").test(Answer("Lima"))
    for path in ("numbr", "math.pi"):
        with pytest.raises(InputError, match="names no scorer"):
            task("im", path)
