import json

import pandas as pd
import pytest
import yaml

from gates.common.errors import InputError
from gates.prompts.encode import unencoded_prompts
from gates.settings.prompts import PromptSettings
from gates.tasks.answers import Answer
from gates.tasks.scoring import tasks_of

# What is expected, with its scorer and an answer that is right.
KINDS = {
    "numbers": ([0, 42, -1.5], "number", ["0", "So 42.", "-1.50"]),
    "texts": (["no", "007", "NA"], "exact", ["No", "007", "na"]),
    "letters": (["A", "B", "C"], "choice", ["A", "(B)", "Answer: C"]),
    "lists": ([["no", "nay"], ["on"], ["1", "one"]], "exact", ["no", "on", "One"]),
    "schemas": (
        [{"type": "integer", "minimum": 3}, {"type": "string"}, {"type": "array", "uniqueItems": True}],
        "json_schema",
        ["3", '"a"', "[1, 2]"],
    ),
}


def _cells(table):
    return table.map(lambda value: json.dumps(value) if isinstance(value, dict | list) else value)


WRITERS = {
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "json": lambda table, path: table.to_json(path, orient="records"),
    "by_index.json": lambda table, path: table.to_json(path),
    "columns.json": lambda table, path: path.write_text(json.dumps(table.to_dict("list"))),
    "csv": lambda table, path: _cells(table).rename(columns=str.title).to_csv(path, index=False),
    "tsv": lambda table, path: _cells(table).to_csv(path, sep="\t"),
    "parquet": lambda table, path: table.to_parquet(path),
    "yaml": lambda table, path: path.write_text(yaml.safe_dump(table.to_dict("records")).replace("'", "")),
}


def read(path):
    return unencoded_prompts(PromptSettings(file=str(path)))


@pytest.mark.parametrize("extension", WRITERS)
@pytest.mark.parametrize("kind", KINDS)
def test_what_is_expected_survives_every_format(tmp_path, extension, kind):
    expected, scorer, answers = KINDS[kind]
    table = pd.DataFrame({"prompt": ["One?", "Two?", "Three?", "Four?"], "expected": [*expected, None]})
    if extension == "yaml":
        table = table[:3]
    WRITERS[extension](table, path := tmp_path / f"tasks.{extension}")
    tasks = tasks_of(read(path), "auto")
    assert [(task.prompt, task.scorer) for task in tasks] == [(index, scorer) for index in range(3)]
    right = [[task.test(Answer(answer)) for answer in answers] for task in tasks]
    assert right == [[True, False, False], [False, True, False], [False, False, True]]


def test_it_may_stand_beside_a_nested_request_or_in_it(tmp_path):
    body = {"model": "m", "messages": [{"role": "user", "content": "One?"}]}
    records = [{"body": body, "expected": 1}, {"request": body | {"expected": False}}]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert [prompt.request.expected for prompt in read(path)] == [1, False]


def test_a_column_of_another_length_is_refused(tmp_path):
    (path := tmp_path / "tasks.json").write_text('{"prompts": ["a", "b", "c"], "expected": ["x", "y"]}')
    with pytest.raises(InputError, match="one 'expected' for each"):
        read(path)
