import csv
import errno
import json
from pathlib import Path
from xml.etree import ElementTree

import pandas
import pytest
from markdown_it import MarkdownIt
from report.samples import HOSTILE, failed_result, gate_result, trace_result

from gates.report import RUN_FILES, SUMMARY_FILES, write_run, write_summary
from gates.results.result import NamedResult


def names(folder):
    return {path.name for path in folder.iterdir()}


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def expecting_rejection(result):
    result["config"]["expect"] = "reject"
    return result


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A sweep whose every free text tries to be markup. Its runs lie in the folders 0 to 2."""
    root = tmp_path_factory.mktemp("hostile")
    results = [gate_result(2, 3, text=HOSTILE), trace_result(text=HOSTILE), failed_result(text=HOSTILE)]
    jobs = [
        NamedResult(HOSTILE + str(index), root / str(index), result) for index, result in enumerate(results)
    ]
    for job in jobs:
        write_run(job.result, job.folder)
    write_summary(jobs, root)
    return root


def test_the_files_are_those_announced(hostile):
    assert names(hostile / "0") == set(RUN_FILES)
    assert names(hostile) == {*SUMMARY_FILES, "0", "1", "2"}


def test_result_json_holds_the_result_exactly(hostile, tmp_path):
    assert json.loads((hostile / "0" / "result.json").read_bytes()) == gate_result(2, 3, text=HOSTILE)
    result = failed_result(text="[\n  1,\n  2\n]")
    write_run(result, tmp_path)
    assert json.loads((tmp_path / "result.json").read_bytes()) == result


def test_throughput_csv(hostile):
    table = pandas.read_csv(hostile / "0" / "throughput.csv").set_index(["side", "phase", "batch"])
    row = table.loc["candidate", "decode", 16]
    assert len(table) == 8
    assert row.tokens_per_second == pytest.approx(12345 * 16 * 1.1)
    assert (row.speedup, row.weight_bytes_read, row.device) == (1.1, 3 * 2**26, "NVIDIA H100 80GB HBM3")


def test_without_timings_throughput_csv_holds_the_memory(tmp_path):
    result = gate_result(mean_kl=0)
    result["gates"]["throughput"] |= {"timings": [], "speedup": None}
    write_run(result, tmp_path)
    found = [(row["side"], row["speedup"], row["peak_bytes"]) for row in rows(tmp_path / "throughput.csv")]
    assert found == [("baseline", "", str(2**28)), ("candidate", "", str(3 * 2**26))]


def test_junit_and_csv_tell_the_outcomes_apart(tmp_path):
    cases = [
        (gate_result(), None, "promote", "0"),
        (gate_result(1), "failure", "reject", "1"),
        (gate_result(1, gate="quality"), None, "promote", "0"),
        (failed_result("input"), "error", "error", "2"),
        (failed_result("fault"), "error", "error", "3"),
        (trace_result(aligned=True), "skipped", "aligned", "0"),
        (trace_result(), "failure", "diverged", "1"),
        (expecting_rejection(gate_result(1)), None, "reject", "0"),
        (expecting_rejection(gate_result()), "failure", "promote", "1"),
        (expecting_rejection(failed_result()), "error", "error", "2"),
    ]
    write_summary([NamedResult(str(index), tmp_path, case[0]) for index, case in enumerate(cases)], tmp_path)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    marks = [next((each.tag for each in case if each.tag != "system-out"), None) for case in suite]
    assert marks == [case[1] for case in cases]
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["10", "3", "3", "1"]
    table = rows(tmp_path / "summary.csv")
    assert [(row["verdict"], row["exit_code"]) for row in table] == [case[2:] for case in cases]
    assert (table[1]["divergence_step"], table[1]["mean_kl"]) == ("100", "0.0003")
    assert "REJECT (expected)" in (tmp_path / "summary.md").read_text(encoding="utf-8")


def test_no_report_of_a_trace_says_promote(tmp_path):
    write_run(trace_result(aligned=True), tmp_path)
    for name in names(tmp_path) - {"result.json", "result.public.json"}:
        assert "promote" not in (tmp_path / name).read_text(encoding="utf-8").lower()


def test_xml_stays_well_formed(hostile):
    for path in hostile.rglob("junit.xml"):
        root = ElementTree.parse(path).getroot()
        assert root.find(".//script") is None
        assert "<script>alert(1)</script>" in root.find(".//system-out").text


def test_no_cell_is_a_formula(hostile):
    cells = [cell for path in hostile.rglob("*.csv") for row in rows(path) for cell in row.values()]
    assert any(cell.startswith("'=cmd") for cell in cells)
    assert not any(part.lstrip().startswith(tuple("=+-@")) for cell in cells for part in cell.split(";"))


def test_markdown_holds_no_markup_but_ours(hostile):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for path in hostile.rglob("summary.md"):
        blocks = parser.parse(path.read_text(encoding="utf-8"))
        inline = [child for block in blocks for child in block.children or []]
        assert {child.type for child in inline} <= {"text", "code_inline", "strong_open", "strong_close"}
        assert not any(block.type == "html_block" or block.tag == "h1" for block in blocks)
        whole = [child.content for child in inline if "<script>" in child.content]
        assert whole
        assert all(
            HOSTILE[HOSTILE.index("]]>") : HOSTILE.index("a\\|b")] in text and "长江" in text
            for text in whole
        )


def test_a_reused_folder_keeps_nothing_of_the_run_before(tmp_path):
    write_run(gate_result(mean_kl=0), tmp_path)
    write_run(failed_result(), tmp_path)
    assert names(tmp_path) == set(RUN_FILES) - {"throughput.csv"}
    assert "PROMOTE" not in (tmp_path / "summary.md").read_text(encoding="utf-8")


def test_a_full_disk_leaves_no_file(tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def fill_up(path, data):
        write_bytes(path, data[:10])
        if "result.json" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    write_run(gate_result(mean_kl=0), tmp_path)
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match="No space"):
        write_run(gate_result(mean_kl=0), tmp_path)
    assert names(tmp_path) == set()
