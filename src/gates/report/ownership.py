"""Tells the files that gates wrote from anyone else's, which are never replaced or deleted.

A file is recognised by its content. That also holds for the folders of earlier releases, for a folder that
was copied without its hidden files, and after another tool has written over one of our reports.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from gates.common.errors import InputError
from gates.common.hashing import digest
from gates.results.search import PLOT_FILE, POLICY_FILE, REJECTED_FILE

RESULT, PUBLIC_RESULT, MANIFEST, JOB_LOG = "result.json", "result.public.json", "sweep.json", "job.log"
RESUME_SEAL, RESUME_RESULT = ".resume.json", ".resume.result.json"
JOB_LOG_START = "The output of a job of gates:\n"
HYDRA_FILES = ("hydra.yaml", "config.yaml", "overrides.yaml")

_A_RESULT = "".join(f'(?=.*"{key}":)' for key in ("schema_version", "mode", "verdict", "gates"))
_A_POLICY = r"# (Passed its confirmation|REJECTED: do not ship this)\.\n"
_OUTCOMES = "PROMOTE|REJECT|INCONCLUSIVE|BAD INPUT|FAULT|SELFCHECK|TRACE|POLICY|RANKED|AS EXPECTED"
_STARTS = {
    RESULT: _A_RESULT,
    PUBLIC_RESULT: _A_RESULT,
    RESUME_RESULT: _A_RESULT,
    RESUME_SEAL: r'\{"checksum": "\w{64}", "value"',
    MANIFEST: r'\{\s*"schema_version": \d+,\s*"jobs": \[\s*\{\s*"name": .*"folder":',
    JOB_LOG: JOB_LOG_START,
    "junit.xml": r'<\?xml[^>]*>\s*<testsuites name="gates".*<testcase classname="gates\.',
    "summary.md": rf"## [^\n]*\n\n(\*\*)?({_OUTCOMES})[^\n]*: ",
    "report.html": rf"<!DOCTYPE html>.*default-src 'none'.*<title>({_OUTCOMES})",
    "summary.csv": "job,mode,verdict,expect,exit_code,",
    "throughput.csv": "side,policy,phase,batch,context,",
    POLICY_FILE: _A_POLICY,
    REJECTED_FILE: _A_POLICY,
    PLOT_FILE: r"<svg.*>weights (held|read) \(MiB\)<",
    "hydra.yaml": r"hydra:\n.*\n +provider: gates\n",
}
_CHECKSUM = "# Checksum, by which a later search sees that this file was edited, and keeps it: "


def is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if path.name in HYDRA_FILES[1:]:
        return is_ours(path.with_name(HYDRA_FILES[0]))
    if path.name == JOB_LOG and is_ours(path.parent / ".hydra" / HYDRA_FILES[0]):
        return True  # an earlier release's, which has no first line of ours
    text = path.read_text("utf-8", errors="replace")
    before, has_checksum, _ = text.partition(f"\n{_CHECKSUM}")
    is_edited = has_checksum and text != with_checksum(f"{before}\n")
    return bool(re.match(_STARTS[path.name], text, re.DOTALL)) and not is_edited


def with_checksum(yaml: str) -> str:
    """For a policy file, which is the one file of ours that users go on to edit."""
    return f"{yaml}{_CHECKSUM}{digest(yaml)[:12]}\n"


def foreign(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of `names` under which `folder` holds something that gates did not write."""
    paths = (folder / name for name in names)
    return [path.name for path in paths if (path.is_symlink() or path.exists()) and not is_ours(path)]


def require_free(folder: Path, names: Iterable[str]) -> None:
    if taken := foreign(folder, names):
        raise InputError(
            f"{folder} holds {' and '.join(taken)}, which gates would replace, but did not write as it is. "
            "Move that away, or choose a folder for gates alone."
        )


def remove_ours(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if is_ours(folder / name):
            (folder / name).unlink()
