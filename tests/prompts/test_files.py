"""Every ordinary way to save a prompt file gives the clean prompts, or a message that names the cause."""

import csv
import io
import json
import random
import subprocess
import sys

import pytest
import yaml

from gates.common.errors import InputError
from gates.prompts import files, source
from gates.prompts.files import read_file
from gates.settings.prompts import PromptSettings

CLEAN = ["Why, then?", "NA", "007", "Où est le café? It’s 5 €.", 'Say "hi"; ${stop}', "no"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Why?"},
]
SHAREGPT = [
    {"From": {"user": "Human", "assistant": "gpt"}.get(turn["role"], "system"), "Value": turn["content"]}
    for turn in [*CHAT, {"role": "assistant", "content": "Because."}]
]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = PromptSettings(file=str(path), **options)
        settings.validate()
        opened = source.Source(str(path), settings)
        requests, read.notes = read_file(opened), opened.notes
        return [each.text or each.messages or each.tokens for each in requests]

    return read


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


WIDE = [["id", "prompt", "kind"], *([index, text, "text"] for index, text in enumerate(CLEAN))]
NARROW = [["prompt"], *([text] for text in CLEAN)]
FORMS = {
    "a.txt": "\n".join(CLEAN) + "\n",
    "padded.TXT": "\n \n".join(f" {text}\t" for text in CLEAN),
    "strings.jsonl": lines(CLEAN),
    "keys.JSONL": lines({"id": 1, " Prompt": text, "tokens": 5} for text in CLEAN).replace("\n", "\n\n"),
    "text.ndjson": lines({"TEXT": text, "prompt": None} for text in CLEAN),
    "really_lines.json": lines({"text": text} for text in CLEAN),
    "strings.json": json.dumps(CLEAN, indent=1, ensure_ascii=False),
    "really_one.jsonl": json.dumps([{"prompt": text} for text in CLEAN]),
    "wrapped.json": json.dumps({"version": 1, "Prompts": CLEAN}),
    "data.json": json.dumps({"data": [{"prompt": text} for text in CLEAN]}),
    "pandas.json": json.dumps({"id": {"0": 1}, "prompt": dict(enumerate(CLEAN))}),
    "wide.csv": table(WIDE),
    "narrow.CSV": table(NARROW),
    "narrow_unquoted.csv": "Prompt\n" + "\n".join(CLEAN),
    "quoted.csv": table(WIDE, quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(WIDE, delimiter=";"),
    "declared.csv": "sep=;\n" + table(WIDE, delimiter=";"),
    "pipes.csv": table(WIDE, delimiter="|"),
    "spaced.csv": "id, TEXT \n" + "".join(f"1, {table([[text]])}" for text in CLEAN),
    "blank_rows.csv": table([["", "", ""], *WIDE[:3], [], ["", "", ""], *WIDE[3:], [" "]]),
    "title.csv": table([["Our prompts, March", "", ""], [], ["by the team"], *WIDE], delimiter=";"),
    "title_like_header.csv": table([["Prompts", "", ""], *WIDE]),
    "narrow_title.csv": "Our prompts, March\n\n" + table(NARROW),
    "index.csv": table([["", "prompt"], *enumerate(CLEAN)]),
    "trailing_delimiter.csv": table([WIDE[0], *([*row, ""] for row in WIDE[1:])]),
    "joined.csv": table([*WIDE[:3], WIDE[0], *WIDE[3:]]),
    "fenced.csv": f"```csv\n{table(NARROW)}```\n",
    "a.tsv": table(WIDE, delimiter="\t"),
    "unquoted.tsv": "text\tid\n" + "".join(f"{text}\t1\n" for text in CLEAN),
    "bare.yaml": "# ours\n" + "".join(f"- {text}\n" for text in CLEAN),
    "keys.YML": "Prompts:\n" + "".join(f"  - Text: {text}\n" for text in CLEAN),
    "suite.yaml": yaml.safe_dump({"name": "mine", "max_new_tokens": 8, "texts": CLEAN}),
    "documents.yaml": yaml.safe_dump_all({"prompt": text} for text in CLEAN),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_each_form_in_each_encoding_gives_the_clean_prompts(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"):
        for line_end in ("\n", "\r\n", "\r", "\r\r\n"):
            content = FORMS[name].replace("\n", line_end).encode(encoding)
            assert read(name, content) == CLEAN, (encoding, line_end)


def test_any_text_survives_a_round_trip(read):
    rng = random.Random(0)
    pieces = [*"ab7,;|\t\"'#:-[]{}\\é长", "\n", " ", "\u2028", "\x0c", "${x}", "prompt"]
    for _ in range(40):
        texts = [f"x{''.join(rng.choices(pieces, k=8))}y" for _ in range(4)]
        rows = [["id", "prompt"], *enumerate(texts)]
        assert read("a.csv", table(rows, delimiter=rng.choice(",;\t"))) == texts
        assert read("b.csv", table(row[1:] for row in rows)) == texts
        assert read("a.jsonl", lines(texts)) == texts
        assert read("a.yaml", yaml.safe_dump(texts)) == texts


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", lines([{"Messages": CHAT}, CHAT, {"body": {"messages": CHAT}}]), [CHAT] * 3),
        ("a.json", json.dumps(CHAT), [CHAT]),
        ("a.json", json.dumps({"messages": CHAT}), [CHAT]),
        ("a.json", json.dumps([{"id": "x", "conversations": SHAREGPT}]), [CHAT]),
        ("a.json", json.dumps([{"system": "Be brief.", "conversations": SHAREGPT[1:]}]), [CHAT]),
        ("a.yaml", "system: Be brief.\nprompts: [Hi]", [CHAT[:2]]),
        ("a.yaml", "shared: &a {system: Be brief.}\nprompts: [{<<: *a, text: Hi}]", [CHAT[:2]]),
        ("a.csv", "System,Prompt\nBe brief.,Hi\n,Hi\n", [CHAT[:2], "Hi"]),
        ("a.csv", table([["id", "messages"], [1, json.dumps(CHAT)]]), [CHAT]),
        ("a.jsonl", '[1, 2]\n{"input_ids": [3.0, "4"]}\n{"Tokens": [0]}', [[1, 2], [3, 4], [0]]),
        ("a.jsonl", "[1, 2]\n", [[1, 2]]),
        ("a.json", '{"input_ids": [[1, 2], [3]]}', [[1, 2], [3]]),
        ("a.json", '{"prompt": [1, 2]}', [[1, 2]]),
        ("a.yaml", "- [1, 2]\n- token_ids: [3]\n- 4\n- '5'", [[1, 2], [3], "4", "5"]),
        ("a.csv", 'input_ids,id\n"[1, 2]",0\n3 4,1\n', [[1, 2], [3, 4]]),
        ("a.csv", "instruction,input\nSpell.,text\nAdd.,\n", ["Spell.\n\ntext", "Add."]),
        ("a.json", '{"turns": ["a"], "data": [{"body": {"text": "Hi"}}]}', ["Hi"]),
        ("a.csv", "prompt,tokens\nHi,12\n", ["Hi"]),
        ("a.csv", 'prompt\r\n"def f():\r\n    "\r\n', ["def f():\n    "]),
        ("a.json", '[" kept as it is\\r\\n"]', [" kept as it is\r\n"]),
        (
            "a.txt",
            "# not a comment\na\x0cb\u2028c\n\ufeffjoined\n\x1a",
            ["# not a comment", "a\x0cb\u2028c", "joined"],
        ),
    ],
)
def test_conversations_ids_and_exact_text(read, name, content, expected):
    assert read(name, content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message", "options", "expected"),
    [
        ("a.csv", "Hi, you\nBye\n", "prompts.header=0", {"header": 0}, ["Hi, you", "Bye"]),
        ("a.csv", "id,question\n1,Hi\n", "prompts.column=NAME", {"column": "Question"}, ["Hi"]),
        ("a.csv", "prompt,text\nHi,Bye\n", "prompts.column=prompt", {"column": "text"}, ["Bye"]),
        ("a.csv", "prompt,prompt\nHi,Bye\n", "two columns", {"header": 1, "column": "2"}, ["Bye"]),
        ("a.csv", "1;Hi, you\n2;Bye\n", "prompts.header=0", {"header": 0, "column": "2"}, ["Hi, you", "Bye"]),
        ("a.csv", "a, b\nc, d\n", "no header", {"header": 0, "delimiter": "none"}, ["a, b", "c, d"]),
        ("a.csv", "Prompts\nprompt\nHi\n", "prompts.header=2", {"header": 2}, ["Hi"]),
        ("a.txt", "Prompt\nHi\n", "prompts.header=1", {"header": 1}, ["Hi"]),
        ("a.txt", "Prompt\nHi\n", "prompts.header=0", {"header": 0}, ["Prompt", "Hi"]),
        ("a.txt", '{"prompt": "Hi"}\n', "prompts.format=jsonl", {"format": "jsonl"}, ["Hi"]),
        ("a.dat", "Hi\n", "prompts.format=NAME", {"format": "txt"}, ["Hi"]),
        ("a.yaml", "Hi\nBye\n", "prompts.format=txt", {"format": "txt"}, ["Hi", "Bye"]),
        ("a.jsonl", '{"q": "Hi"}\n', "prompts.column=NAME", {"column": "q"}, ["Hi"]),
        ("a.json", '{"text": "Hi", "input_ids": [1]}', "prompts.column=", {"column": "input_ids"}, [[1]]),
        ("a.json", json.dumps([CHAT[1], CHAT[3]]), "column=content", {"column": "content"}, ["Hi", "Why?"]),
    ],
)
def test_an_ambiguity_names_the_override_that_settles_it(read, name, content, message, options, expected):
    with pytest.raises(InputError, match=message):
        read(name, content)
    assert read(name, content, **options) == expected


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Почему небо синее?"),
        ("gbk", "请介绍一下长江"),
        ("shift_jis", "日本の四季について"),
        ("euc_kr", "김치를 만드는 방법"),
        ("cp1250", "Napisz krótką bajkę o małym lisie"),
        ("cp850", "Décris un été"),
        ("mac_roman", "I don’t know"),
    ],
)
def test_another_encoding_is_never_read_in_silence(read, encoding, text):
    try:
        read("a.txt", text.encode(encoding))
        said = read.notes[0]
    except InputError as error:
        said = str(error)
    assert "windows-1252" in said.lower()
    assert "prompts.encoding=" in said
    assert read("a.txt", text.encode(encoding), encoding=encoding) == [text]


@pytest.mark.parametrize("text", ["a", "Hi", "café", "It’s 5 €.", "\x1b[32mWhy?\x1b[0m", "GIF89a?"])
@pytest.mark.parametrize(
    ("encoding", "named"),
    [
        ("utf-8", ""),
        ("utf-8-sig", ""),
        ("utf-16", "utf-16"),
        ("utf-32", "utf-32"),
        ("cp1252", "windows-1252"),
    ],
)
def test_a_short_file_is_read_and_any_encoding_but_utf_8_is_named(read, text, encoding, named):
    assert read("a.txt", text.encode(encoding)) == [text]
    is_utf_8 = not named or text.encode(encoding) == text.encode()
    assert [named in note for note in read.notes] == ([] if is_utf_8 else [True])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_must_be_named(read, encoding):
    with pytest.raises(InputError, match=r"NUL bytes.*prompts\.encoding="):
        read("a.txt", "café".encode(encoding))
    assert read("a.txt", "café".encode(encoding), encoding=encoding) == ["café"]


def test_no_installed_detector_is_asked(read, monkeypatch):
    monkeypatch.setattr("bs4.dammit._chardet_dammit", lambda data: pytest.fail("a detector was asked"))
    with pytest.raises(InputError, match="neither UTF-8 nor Windows-1252"):
        read("a.txt", b"a\x81b")


def test_western_text_is_taken_for_windows_1252(read):
    texts = ["¿Qué años?", "Größe „Maß“", "«\xa0créée\xa0»", "NÃO há informações", "þýðing", "l’été—½ m²"]
    assert read("a.txt", "\n".join(texts).encode("cp1252")) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((f"a.{kind}", " \n", "holds no prompts") for kind in ("txt", "csv", "json", "yaml")),
        ("a.csv", "id,prompt\n", "holds no prompts"),
        ("a.json", "[]", "holds no prompts"),
        ("a.csv", "id,prompt\n1,Hi, you\n", "line 2 has 3 cells"),
        ("a.csv", "id,prompt,note\n1,Hi, you,\n2,Bye,\n", "line 2 has 4 cells"),
        ("a.csv", "id,prompt,note\n1,Hi\nyou,x\n2,Bye,x\n", "line 2 has 2 cells"),
        ("a.csv", "id,prompt\n1,Hi\nyou\n", "line 3 has an empty 'prompt'"),
        ("a.csv", "prompt,id\nHi\nyou,1\n", "line 2 has 1 cells"),
        ("a.csv", 'id,prompt\n1,"Hi\n2,Bye\n', "line 2 has a quote that is not closed"),
        ("a.tsv", 'prompt\n"Hi" she said\n', "line 2 has a quote"),
        ("a.jsonl", '"Hi"\n{"prompt": "By', "line 2, column 12 is not valid JSON"),
        ("a.jsonl", '"Hi" "Bye"', "more follows"),
        ("a.jsonl", '"Hi"\n{"prompt": 7}', "line 2 has the int '7'"),
        ("a.jsonl", '"Hi"\n["a", "b"]', "neither token ids"),
        ("a.json", "[[1, true]]", "neither token ids"),
        ("a.json", "[[1, 2.5]]", "neither token ids"),
        ("a.json", '["Hi", ""]', "entry 2 is empty"),
        ("a.json", '{"prompt": "Hi", "prompt": "Bye"}', "occurs twice"),
        ("a.json", '[[{"role": "critic", "content": "x"}]]', "role 'critic'"),
        ("a.json", '[[{"role": "user", "content": [{"type": "image"}]}]]', "other than text"),
        ("a.json", '[[{"role": "assistant", "content": "x"}]]', "user says nothing"),
        ("a.yaml", "prompt: Hi\nprompt: Bye\n", "twice"),
        ("a.yaml", "- Translate: this\n", "in quotes"),
        ("a.yaml", "- a: b: c\n", "line 1 is not valid YAML"),
        ("a.yaml", "- !important Hi\n", "tag"),
        ("a.yaml", "- !!python/object/apply:os.getcwd []\n", "tag"),
        ("a.yaml", "[1, 2]", "only numbers"),
        ("a.yaml", "&a [*a]", "alias"),
        ("a.txt", "Hello".encode("utf-16")[:-1], "NUL bytes"),
        ("a.csv", b"PK\x03\x04\x14", "Excel"),
        ("a.txt", "{\\rtf1 Hi}", "rich text"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.txt", "café".encode("cp1252"), "windows-1252"),
        ("a.txt", "café\n".encode() + "café".encode("cp1252"), "windows-1252"),
        ("a.csv", "Hi\ntext\nBye\n", "as a title ('Hi')"),
        ("a.json", json.dumps([SHAREGPT]), "closing answer"),
        ("a.txt", "a\xa0b", "no-break"),
        ("a.txt", "cafe\u0301", "NFC"),
    ],
)
def test_a_guess_is_noted(read, name, content, note):
    read(name, content)
    assert [note in each for each in read.notes] == [True]


def test_a_clean_file_has_no_notes(read):
    read("a.csv", FORMS["wide.csv"])
    assert read.notes == []


def test_a_path_that_is_no_file(tmp_path):
    for path in (tmp_path, tmp_path / "missing.txt"):
        with pytest.raises(InputError, match="cannot be read"):
            read_file(source.Source(str(path), PromptSettings()))


@pytest.mark.parametrize(
    "options", [{"limit": 0}, {"header": -1}, {"encoding": "rot13"}, {"delimiter": ":"}, {"column": "a"}]
)
def test_an_option_that_is_wrong_or_does_not_apply(read, options):
    with pytest.raises(InputError, match=f"prompts.{next(iter(options))}"):
        read("a.txt", "Hi", **options)


def parquet(columns, **options):
    pyarrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    data = io.BytesIO()
    writer.write_table(pyarrow.table(columns), data, **options)
    return data.getvalue()


def test_parquet(read):
    assert read("a.Parquet", parquet({"id": range(6), "Prompt": CLEAN})) == CLEAN
    assert read("a.parquet", parquet({"text": [text.encode() for text in CLEAN] + [None]})) == CLEAN
    assert read("a.parquet", parquet({"messages": [CHAT, None], "input_ids": [None, [1]]})) == [CHAT, [1]]
    with pytest.raises(InputError, match=r"it has 'q'.*prompts\.column"):
        read("a.parquet", parquet({"q": CLEAN}))
    with pytest.raises(InputError, match="not a whole Parquet file"):
        read("a.parquet", parquet({"prompt": CLEAN})[:-20])


def test_parquet_that_unpacks_past_the_limit(read):
    pyarrow = pytest.importorskip("pyarrow")
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 5000, ["a" * 2**20])
    for content in (
        parquet({"prompt": repeated}),
        parquet({"prompt": ["a" * 2**25] * 3}, use_dictionary=False),
    ):
        with pytest.raises(InputError, match="unpacks to more than the limit of 64 MiB"):
            read("a.parquet", content)


def test_size_limit(tmp_path):
    path = tmp_path / "a.txt"
    with path.open("wb") as file:
        file.truncate(source.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        read_file(source.Source(str(path), PromptSettings()))


@pytest.mark.parametrize(("name", "start"), [("a.txt", ""), ("a.csv", "prompt\n"), ("a.jsonl", "")])
def test_count_limit(read, monkeypatch, name, start):
    monkeypatch.setattr(files, "MAX_PROMPTS", 5)
    assert len(read(name, start + '"a"\n' * 5)) == 5
    with pytest.raises(InputError, match=r"limit of 5 prompts.*prompts\.limit"):
        read(name, start + '"a"\n' * 6)
    assert len(read(name, start + '"a"\n' * 6, limit=2)) == 2


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_nesting_limit(read, name):
    def nested(depth):
        return '{"prompt": "Hi", "meta": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert read(name, nested(32)) == ["Hi"]
    for depth in (33, 200_000):
        with pytest.raises(InputError, match="limit of 32 levels"):
            read(name, nested(depth))


@pytest.mark.parametrize(("seed", "message"), [("x", "1,000,000 values"), ("x" * 10_000, "64 MiB")])
def test_yaml_alias_bomb(read, seed, message):
    levels = [f"k{level}: &k{level} [{f'*k{level - 1}, ' * 9}]" for level in range(1, 20)]
    with pytest.raises(InputError, match=message):
        read("a.yaml", "\n".join([f"k0: &k0 {seed}", *levels, "prompts: *k19"]))


@pytest.mark.slow
def test_damaged_files_never_crash(read):
    rng = random.Random(0)
    forms = [*FORMS.items(), ("chat.json", json.dumps([SHAREGPT])), ("chat.yaml", yaml.safe_dump([CHAT]))]
    refused = 0
    for name, content in forms * 30:
        data = bytearray(content.encode())
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(data))
            data[start : start + rng.randint(0, 6)] = rng.choices(
                b'"\n,;:[]{}&*!-? 1\xff\x00', k=rng.randint(1, 2)
            )
        try:
            assert read(name, bytes(data))
        except InputError:
            refused += 1
    assert refused


@pytest.mark.slow
def test_the_readers_and_reports_import_no_torch():
    code = "import sys, gates.prompts, gates.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
