"""Logs and datasets give the ids of transformers' own template call, or a note on what is missing."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from gates.common.errors import InputError
from gates.prompts import tokens_of
from gates.prompts.source import MAX_BYTES

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% if documents %}{{ documents | tojson }}{% endif %}"
    "{% for m in messages %}<{{ m.role }} {{ m.name }} {{ m.tool_call_id }} {{ m.reasoning_content }}>"
    "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}{% if enable_thinking is false %}<quick>{% endif %}"
)
STOCK = {"name": "stock", "parameters": {"properties": {"item": {"maxLength": 9}}, "strict": True}}
TOOLS = [{"type": "function", "function": STOCK}]
USER = {"role": "user", "content": "Any nails left?"}
RESULT = {"role": "tool", "content": "12", "tool_call_id": "7"}
PARTS = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
QUICK = {"enable_thinking": False}


def says(role, content, **rest):
    return {"role": role, "content": content, **rest}


def calls(arguments, content=None):
    call = {"id": "7", "type": "function", "function": {"name": "stock", "arguments": arguments}}
    return says("assistant", content, tool_calls=[call])


REQUEST = {
    "messages": [USER, calls('{"item": "nägel"}'), RESULT],
    "tools": TOOLS,
    "chat_template_kwargs": QUICK,
}
AS_SERVED = [USER, calls({"item": "nägel"}, ""), RESULT]
BARE_CALL = {"name": "stock", "arguments": {}}
WRAPPED = says("assistant", "", tool_calls=[{"type": "function", "function": BARE_CALL}])


@pytest.fixture
def ids(tokenizer):
    tokenizer.chat_template = TEMPLATE

    def ids(messages, **options):
        messages = [says("user", messages)] if isinstance(messages, str) else messages
        options = {"add_generation_prompt": True} | options
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)

    return ids


def as_csv(records):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    for record in records:
        writer.writerow(
            {key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in record.items()}
        )
    return text.getvalue()


def as_parquet(records, **options):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), data, **options)
    return data.getvalue()


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


WRITERS = {
    "a.jsonl": as_lines,
    "a.json": json.dumps,
    "wrapped.json": lambda records: json.dumps({"data": records}),
    "a.yaml": lambda records: yaml.safe_dump(records, sort_keys=False),
    "a.csv": as_csv,
    "a.parquet": as_parquet,
    "a.JSONL.GZ": lambda records: gzip.compress(as_lines(records).encode()),
    "a.parquet.gz": lambda records: gzip.compress(as_parquet(records)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_tool_use_in_each_kind_of_file(prompts_of, ids, name):
    (prompt,) = prompts_of(WRITERS[name]([REQUEST]), name)
    assert (prompt.tokens, prompt.notes) == (ids(AS_SERVED, tools=TOOLS, **QUICK), ())


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("second", ["input", "context"])
def test_an_instruction_with_its_input_in_each_kind_of_file(prompts_of, ids, name, second):
    records = [{"instruction": "Sort.", second: text, "output": "a b"} for text in ("b a", "")]
    prompts = prompts_of(WRITERS[name](records), name)
    assert [(each.tokens, each.notes) for each in prompts] == [(ids("Sort.\n\nb a"), ()), (ids("Sort."), ())]


@pytest.mark.parametrize("column", [list, lambda cells: dict(enumerate(cells))])
def test_an_instruction_with_its_input_by_columns(prompts_of, column):
    table = {"instruction": column(["Sort.", "Add."]), "input": column(["b a", 12])}
    assert [each.text for each in prompts_of(json.dumps(table), "a.json")] == ["Sort.\n\nb a", "Add.\n\n12"]


@pytest.mark.parametrize(
    ("record", "messages", "options"),
    [
        ({"messages": [USER, calls(""), RESULT]}, [USER, calls({}, ""), RESULT], {}),
        ({"messages": [USER, calls('{"it'), RESULT]}, [USER, calls('{"it', ""), RESULT], {}),
        ({"messages": [USER, calls("{}")], "tools": TOOLS}, [USER], {"tools": TOOLS}),
        ({"messages": [says("user", PARTS, name="Jo")]}, [says("user", "One\nTwo", name="Jo")], {}),
        ({"system": PARTS, "messages": [USER]}, [says("system", "One\nTwo"), USER], {}),
        (
            {"messages": [says("system", "A"), USER, says("developer", "B")]},
            [says("system", "A\n\nB"), USER],
            {},
        ),
        (
            {"messages": [USER, says("assistant", None, reasoning="Hm"), USER]},
            [USER, says("assistant", "", reasoning_content="Hm"), USER],
            {},
        ),
        (
            {
                "functions": [STOCK],
                "messages": [USER, says("assistant", None, function_call=BARE_CALL), says("function", "1")],
            },
            [USER, WRAPPED, says("tool", "1")],
            {"tools": TOOLS},
        ),
        (
            {
                "tools": json.dumps([STOCK]),
                "conversations": [
                    USER,
                    {"from": "function_call", "value": json.dumps(BARE_CALL)},
                    {"from": "observation", "value": "1"},
                ],
            },
            [USER, WRAPPED, says("tool", "1")],
            {"tools": TOOLS},
        ),
        ({"prompt": "Hi", "reasoning_effort": "none"}, "Hi", QUICK),
        ({"prompt": "Hi", "extra_body": {"chat_template_kwargs": QUICK}}, "Hi", QUICK),
        ({"prompt": "Hi", "documents": [{"text": "A"}]}, "Hi", {"documents": [{"text": "A"}]}),
        (
            {"messages": [USER, says("assistant", "We have")], "continue_final_message": True},
            [USER, says("assistant", "We have")],
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
        (
            {"instruction": "Why?", "history": [["Hi", "Hello"]]},
            [says("user", "Hi"), says("assistant", "Hello"), says("user", "Why?")],
            {},
        ),
        ({"turns": [{"content": "Why?"}]}, "Why?", {}),
    ],
)
def test_a_record_reaches_the_template_as_a_server_passes_it(prompts_of, ids, record, messages, options):
    assert [each.tokens for each in prompts_of([record])] == [ids(messages, **options)]


def test_a_template_gets_the_parts_the_role_and_the_variant_that_it_asks_for(prompts_of, ids, tokenizer):
    loop = "{% for m in messages %}{{ m.role == 'developer' }}{% for p in m['content'] %}[{{ p.text }}]"
    tokenizer.chat_template = {"default": "plain", "tool_use": loop + "{% endfor %}{% endfor %}"}
    messages = [says("developer", PARTS), says("user", PARTS)]
    (prompt,) = prompts_of([{"messages": messages, "tools": TOOLS}])
    assert tokenizer.decode(prompt.tokens) == "True[One][Two]False[One][Two]"


def test_template_options(prompts_of, ids):
    records = ["Hi", {"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": True}}]
    assert [each.tokens for each in prompts_of(records, template_options=QUICK)] == [
        ids("Hi", **QUICK),
        ids("Hi"),
    ]
    assert prompts_of(None, texts=["Hi"], template_options=QUICK)[0].tokens == ids("Hi", **QUICK) != ids("Hi")
    for settings in ({"template_options": {"quick": 1}}, {"template_options": QUICK, "chat": False}):
        with pytest.raises(InputError, match="has no effect"):
            prompts_of(["Hi"], **settings)


def test_a_prompt_can_be_encoded_again_or_sent(prompts_of, ids, tokenizer):
    prompt, raw = prompts_of([REQUEST, [1, 2]])
    messages = [USER, calls('{"item": "nägel"}', ""), RESULT]
    assert prompt.request.chat_request() == REQUEST | {"messages": messages, "add_generation_prompt": True}
    assert raw.request.chat_request() is None
    tokenizer.chat_template = "Other: " + TEMPLATE
    assert tokens_of(prompt.request, tokenizer) == ids(AS_SERVED, tools=TOOLS, **QUICK) != prompt.tokens


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"turns": ["Why?", "And then?"]}, "each later turn"),
        ({"prompt": "Hi", "context": "A"}, "'context' beside it is left out"),
        ({"text": "Hi", "instruction": "A"}, "prompts.column=instruction"),
        ({"text": "served", "request": REQUEST}, "prompts.column=request"),
        ({"prompt": "Hi", "temperature": "hot"}, "'temperature' whose type"),
        ({"tools": TOOLS, "body": {"prompt": "Hi"}}, "outside the request is left out: 'tools'"),
        ({"prompt": "Hi", "chat_template_kwargs": {"mood": 1}}, "lack their option mood"),
        ({"input_ids": [1], "tools": TOOLS}, "lack their tools"),
    ],
)
def test_what_is_left_out_is_noted(prompts_of, ids, record, note):
    assert [note in each for each in prompts_of([record])[0].notes] == [True]


@pytest.mark.parametrize(("tools", "cause"), [("a hammer", "as its tools"), (TOOLS * 200, "model's context")])
def test_a_prompt_never_runs_without_its_tools(prompts_of, ids, tools, cause):
    with pytest.raises(InputError, match=cause):
        prompts_of([{"prompt": "Hi", "tools": tools}])


def test_what_a_template_ignores_is_noted(prompts_of, tokenizer):
    tokenizer.chat_template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    (note,) = prompts_of([REQUEST])[0].notes
    assert "tools, tool calls, tools' results, option enable_thinking" in note


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"custom_id": "1", "url": "/v1/chat/completions", "body": REQUEST}, None),
        ({"conversation": "c1", "turns": 3, "request": REQUEST, "response": {"messages": [USER]}}, None),
        ({"http": {"request": {"body": json.dumps(REQUEST)}}, "tags": [{"a": 1}]}, None),
        ({"a": {"sent": REQUEST}, "b": {"prompt": "Hi"}}, "a.sent"),
        ({"a": json.dumps(REQUEST), "b": {"prompt": "Hi"}}, "a"),
    ],
)
def test_a_request_nested_in_a_log(prompts_of, ids, record, column):
    for count in (1, 2):
        prompts = prompts_of([record] * count, column=column)
        assert [each.tokens for each in prompts] == [ids(AS_SERVED, tools=TOOLS, **QUICK)] * count
    if column:
        with pytest.raises(InputError, match=f"prompts.column={column}"):
            prompts_of([record])


def test_a_logged_completion_gets_no_template(prompts_of, tokenizer):
    (prompt,) = prompts_of([{"url": "/v1/completions", "body": {"prompt": "Hi"}}])
    assert prompt.tokens == tokenizer.encode("Hi")


def test_only_a_log_may_hold_records_that_are_no_prompts(prompts_of):
    others = [{"path": "/health"}, {"messages": [says("user", [{"type": "image_url"}])]}]
    prompts = prompts_of([*others, {"request": {"prompt": "Hi"}}, {"model": "m", "prompt": "Bye"}], limit=2)
    assert [each.text for each in prompts] == ["Hi", "Bye"]
    assert "1 of its records" in prompts[0].notes[0]
    assert "1 of its requests" in prompts[0].unread[0]
    with pytest.raises(InputError, match="line 2 has no prompt"):
        prompts_of([{"prompt": "Hi"}, {"promt": "Bye"}])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [says("user", [{"type": "image_url"}])]},
        {"messages": [USER], "tools": [{"type": "web_search"}]},
        {"messages": [USER | {"tools": TOOLS}]},
        {"prompt": "Hi", "chat_template": "A"},
        {"prompt": "Hi", "images": ["a.png"]},
        {"url": "/v1/responses", "body": {"model": "m", "input": "Hi"}},
        {"request": {"contents": [{"parts": [{"text": "Hi"}]}]}},
    ],
)
def test_a_request_that_cannot_run_whole_is_reported_as_unread(prompts_of, record):
    harmless = [{"path": "/health"}, {"url": "/v1/embeddings", "body": {"model": "m", "input": "Hi"}}]
    log = [{"model": "m", "prompt": "Bye"}, *harmless]
    assert prompts_of(log)[0].unread == ()
    assert len(prompts_of([*log, record])[0].unread) == 1


def test_a_logged_batch_of_completions_gives_each_prompt(prompts_of):
    prompts = prompts_of([{"model": "m", "prompt": ["a", "b"]}, {"model": "m", "prompt": [[1], [2, 3]]}])
    assert [each.text for each in prompts[:2]] + [each.tokens for each in prompts[2:]] == [
        "a",
        "b",
        [1],
        [2, 3],
    ]


def test_every_turn_of_mt_bench_runs(prompts_of):
    records = [{"question_id": 81, "turns": ["Why?", "And then?"]}, {"turns": ["How?"]}]
    assert [each.text for each in prompts_of(records)] == ["Why?", "Why?\n\nAnd then?", "How?"]
    assert [each.text for each in prompts_of(records, limit=1)] == ["Why?"]


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "a.yaml"])
def test_empty_conversations_are_left_out_and_counted(prompts_of, name):
    turns = [
        [],
        [{"from": "human", "value": "Hi"}],
        [{"from": "gpt", "value": "Hm"}],
        [{"from": "human", "value": ""}],
    ]
    records = [{"id": str(number), "conversations": each} for number, each in enumerate(turns)]
    (prompt,) = prompts_of(WRITERS[name](records), name)
    assert (prompt.text, prompt.unread) == ("Hi", ())
    assert "3 of its records hold no prompt" in prompt.notes[0]
    with pytest.raises(InputError, match="user says nothing"):
        prompts_of(WRITERS[name](records[2:]), name)


PARAMETERS = {"temperature": 0.7, "top_k": 40, "seed": 1, "parallel_tool_calls": False, "tool_choice": "auto"}


@pytest.mark.parametrize("name", WRITERS)
def test_a_request_keeps_its_parameters(prompts_of, name):
    json_mode = {"response_format": {"type": "json_object"}}
    record = {"prompt": "Hi", "stop": "1", "max_completion_tokens": 9, **PARAMETERS, **json_mode}
    (prompt,) = prompts_of(WRITERS[name]([record]), name)
    assert prompt.request.parameters == PARAMETERS | json_mode | {"stop": ["1"], "max_tokens": 9}
    assert (prompt.notes, prompt.request.chat_request().keys()) == ((), {"messages", "add_generation_prompt"})


def test_a_request_to_the_messages_endpoint_equals_its_chat_twin(prompts_of, ids):
    def use(number):
        return {"type": "tool_use", "id": number, "name": "stock", "input": {"item": "nägel"}}

    thought = {"type": "thinking", "thinking": "Hm", "signature": "x"}
    results = [
        {"type": "tool_result", "tool_use_id": "7", "content": "12"},
        {"type": "tool_result", "tool_use_id": "8", "content": PARTS},
    ]
    request = {
        "model": "m",
        "max_tokens": 9,
        "system": [{"type": "text", "text": "x-anthropic-billing-header: 1"}, *PARTS],
        "messages": [
            USER,
            says("assistant", [thought, {"type": "redacted_thinking"}, PARTS[0], use("7"), use("8")]),
            says("user", [*results, PARTS[1]]),
        ],
        "tools": [{"name": "stock", "input_schema": STOCK["parameters"], "cache_control": {}}],
        "tool_choice": {"type": "tool", "name": "stock", "disable_parallel_tool_use": True},
        "stop_sequences": ["."],
        "thinking": {"type": "disabled"},
    }
    (call,) = calls({"item": "nägel"})["tool_calls"]
    twin = [
        says("system", "OneTwo"),
        USER,
        says("assistant", "One", reasoning_content="Hm", tool_calls=[call, call | {"id": "8"}]),
        RESULT,
        says("tool", "One\nTwo", tool_call_id="8"),
        says("user", "Two"),
    ]
    (prompt,) = prompts_of([{"path": "/v1/messages", "body": request}])
    assert prompt.tokens == ids(twin, tools=TOOLS, **QUICK)
    assert prompt.request.parameters == {
        "max_tokens": 9,
        "stop": ["."],
        "tool_choice": {"type": "function", "function": {"name": "stock"}},
        "parallel_tool_calls": False,
    }
    results[0]["content"] = [{"type": "image"}]
    assert prompts_of([request, {"model": "m", "prompt": "Hi"}])[0].unread


def sample(*requests, name="none"):
    """As lm-evaluation-harness logs one."""
    arguments = {
        f"gen_args_{i}": {f"arg_{j}": value for j, value in enumerate(each)}
        for i, each in enumerate(requests)
    }
    return {"doc_id": 0, "doc": {"prompt": "Why?"}, "arguments": arguments, "resps": [["4"]], "filter": name}


@pytest.mark.parametrize(
    ("record", "given"),
    [
        (sample(("Q: 1?\nA: 1\n\nQ: Why?\nA:", {"until": ["Q:"]})), "Q: 1?\nA: 1\n\nQ: Why?\nA:"),
        (sample(("Q: Why?", " A"), ("Q: Why?", " B"), ("", " A")), "Q: Why?"),
        (sample(("", "A cat sleeps."), ("", "A cat sleep.")), "A cat sleeps."),
        (sample() | {"arguments": {"gen_args_0": {"arg_1": " A", "arg_0": "Q: Why?"}}}, "Q: Why?"),
        (sample() | {"arguments": [["Q: Why?", " A"]]}, "Q: Why?"),
        (sample(([json.dumps([USER])], {"until": []})), [USER]),
        (sample(([USER], {"until": []})), [USER]),
    ],
)
def test_a_sample_of_the_harness_gives_what_the_model_was_given(prompts_of, ids, tokenizer, record, given):
    expected = tokenizer.encode(given) if isinstance(given, str) else ids(given)
    for records in ([record], [record, record | {"filter": "other"}]):
        assert [each.tokens for each in prompts_of(records)] == [expected]


LONG = 100_001
HUGE = {
    "bare.json": json.dumps([1] * LONG + [None]),
    "ids.json": json.dumps({"input_ids": [1] * LONG + [None]}),
    "a.jsonl": as_lines([{"prompt": "Hi"}, {"request": {"prompt": [None] * LONG}}]),
    "messages.jsonl": as_lines([{"messages": [USER] + [{}] * LONG}]),
    "parts.jsonl": as_lines([{"messages": [says("user", [None] * LONG)]}]),
    "a.csv": "input_ids\n" + "x " * LONG,
    "a.parquet": as_parquet([{"input_ids": [None] * LONG}]),
    "a.yaml": "- [" + "x, " * 5000 + "]",
}


@pytest.mark.parametrize("name", HUGE)
def test_a_length_is_checked_before_the_items(prompts_of, name):
    """Each list has bad items, which would give another message."""
    with pytest.raises(InputError, match="than fit the model's context of 4,096"):
        prompts_of(HUGE[name], name)


def test_a_huge_text_is_refused_from_its_start(prompts_of, tokenizer, monkeypatch):
    encode, sizes = tokenizer.encode, []
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **rest: sizes.append(len(text)) or encode(text, **rest)
    )
    with pytest.raises(InputError, match="far past the model's context"):
        prompts_of("a b " * 100_000, "a.txt")
    assert sum(sizes) < 40_000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"prompt": "Hi", "tools": "SECRET"}'),
        ("a.jsonl", '{"prompt": "Hi", "x": SECRET}'),
        ("a.jsonl", '{"messages": "SECRET"}'),
        ("a.yaml", "- SECRET: this"),
        ("a.yaml", "- *SECRET"),
        ("a.csv", "SECRET\nBye"),
        ("a.csv", 'prompt\n"SECRET'),
    ],
)
def test_a_message_has_the_files_text_only_in_the_quotes_that_keep_it_private(prompts_of, name, content):
    with pytest.raises(InputError, match=r" '[^']*SECRET[^']*'"):
        prompts_of(content, name)


TEXTS = [f"Où est le n° {number} ?" for number in range(6)]
CUTTABLE = {
    "a.txt": "".join(f"{text}\n" for text in TEXTS),
    "a.jsonl": as_lines({"prompt": text} for text in TEXTS),
    "a.json": json.dumps([{"prompt": text} for text in TEXTS], indent=1, ensure_ascii=False),
    "a.csv": "id,prompt\n" + "".join(f'1,"{text}"\n' for text in TEXTS),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CUTTABLE)
def test_a_limit_stops_before_any_cut(prompts_of, name):
    data = CUTTABLE[name].encode()
    for end in range(data.index(TEXTS[4].encode()), len(data)):
        for content in (data[:end], data[:end] + b"\0" * 9, gzip.compress(data[:end])[:-8]):
            assert [each.text for each in prompts_of(content, name, limit=3)] == TEXTS[:3]


@pytest.mark.slow
@pytest.mark.parametrize("name", CUTTABLE)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_limit_gives_the_first_prompts_whole(prompts_of, name, encoding):
    for content in (CUTTABLE[name], CUTTABLE[name].rstrip(), f"```\n{CUTTABLE[name]}\n```"):
        for limit in range(1, 8):
            assert [each.text for each in prompts_of(content.encode(encoding), name, limit=limit)] == TEXTS[
                :limit
            ]


def test_a_cut_that_is_reached_is_refused(prompts_of):
    with pytest.raises(InputError, match=r"line 6.*prompts\.limit=5 or less"):
        prompts_of(CUTTABLE["a.jsonl"][:-5], limit=6)
    with pytest.raises(InputError, match=r"cannot be read to its end.*prompts\.limit"):
        prompts_of(gzip.compress(CUTTABLE["a.jsonl"].encode())[:-8], "a.jsonl.gz")
    with pytest.raises(InputError, match="not valid JSON"):
        prompts_of(json.dumps([says("system", "A"), USER, USER])[:-9], "a.json", limit=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [("a.txt", "", "Hi\n"), ("a.jsonl", "", '"Hi"\n'), ("a.json", "[", '"Hi",'), ("a.csv", "text\n", "Hi\n")],
)
def test_a_limit_opens_a_file_that_is_too_large(prompts_of, name, start, piece):
    block = gzip.compress(piece.encode() * 2**20)
    content = gzip.compress(start.encode()) + block * (MAX_BYTES >> 21)
    assert [each.text for each in prompts_of(content, f"{name}.gz", limit=2)] == ["Hi", "Hi"]
    with pytest.raises(InputError, match=r"limit of 64 MiB.*prompts\.limit"):
        prompts_of(content, f"{name}.gz")


def test_a_limit_leaves_later_groups_of_rows_packed(prompts_of):
    content = as_parquet([{"prompt": "Hi"}, {"prompt": "a" * (MAX_BYTES + 1)}], row_group_size=1)
    assert [each.text for each in prompts_of(content, "a.parquet", limit=1)] == ["Hi"]
