"""The HTML reports, as a real browser lays them out."""

import html
import json
import re

import pytest
from report.chromium import CHROMIUM, run_chromium
from report.samples import HOSTILE, failed_result, gate_result, trace_result

from gates.report import write_run, write_summary
from gates.results.result import NamedResult

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")

# The reports hold no script, so a page of the test's own frames them and measures them.
PROBE = """<!DOCTYPE html><meta charset="utf-8"><body><script>
onload = () => {
  const found = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    found[frame.name] = {
      tags: [...new Set(all("*").map(each => each.localName))],
      verdict: page.querySelector(".verdict").innerText,
      marks: all("mark").map(each => each.textContent),
      texts: all(".pair .text").map(each => each.textContent),
      corners: all(".pair > div").map(each => each.getBoundingClientRect()).map(box => [box.x, box.y]),
      charts: all("figure svg").filter(each => each.clientHeight > 100).map(each => each.textContent),
      links: all("a").map(each => each.href),
      overflow: page.documentElement.scrollWidth - frame.clientWidth,
    };
  }
  document.body.textContent = JSON.stringify(found);
};
</script>"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def pages(root):
    results = {
        "plain": gate_result(1, 2, mean_kl=0.01),
        "exact": gate_result(0, 2, mean_kl=0, speedup=1.2),
        "hostile": gate_result(1, 2, text=HOSTILE),
        "trace": trace_result(text=HOSTILE),
        "error": failed_result(text=HOSTILE),
    }
    jobs = [
        NamedResult(HOSTILE if name == "hostile" else name, root / name, each)
        for name, each in results.items()
    ]
    for job in jobs:
        write_run(job.result, job.folder)
    write_summary(jobs, root)
    sources = {name: f"{name}/report.html" for name in results} | {"sweep": "report.html"}
    frames = (
        f'<iframe name="{name}" src="{source}" width="1000"></iframe>' for name, source in sources.items()
    )
    (root / "probe.html").write_text(PROBE + "".join(frames))
    dom = run_chromium(root / "probe.html", "--allow-file-access-from-files", "--dump-dom")
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_the_verdict(pages):
    assert pages["plain"]["verdict"] == "REJECT 6,543 tokens compared on NVIDIA H100 80GB HBM3"
    assert pages["trace"]["verdict"].startswith("TRACE DIVERGED")
    assert pages["error"]["verdict"].startswith("BAD INPUT")


def test_the_texts_stand_side_by_side_with_the_divergence_marked(pages):
    page = pages["plain"]
    assert page["texts"][:2] == ["Cold speeds up the process.", "Cold speeds up a change."]
    assert page["marks"] == [" the", " a"] * 2  # under the first divergence, and in the list of all prompts
    (left, left_top), (right, right_top) = page["corners"][:2]
    assert left_top == right_top
    assert right - left > 400


def test_the_charts_are_drawn(pages):
    assert "KL (nats)" in pages["plain"]["charts"][0]
    assert "relative L2" in pages["trace"]["charts"][0]
    by_size, by_speed, *others = pages["sweep"]["charts"]
    assert all(word in by_size for word in ("as shipped", "plain", "exact"))
    assert all(word in by_speed for word in ("speed-up", "plain", "exact"))
    assert "$x$" in others[0]  # that job has a baseline of its own


def test_text_stays_text(pages):
    assert HOSTILE[: HOSTILE.index("\x1b")] in pages["hostile"]["texts"][0]
    for page in pages.values():
        assert not {"script", "img", "image", "link", "iframe"} & set(page["tags"])
        assert page["overflow"] <= 0


def test_a_sweep_links_to_its_runs(pages, root):
    assert pages["sweep"]["links"][0] == (root / "plain" / "report.html").as_uri()
