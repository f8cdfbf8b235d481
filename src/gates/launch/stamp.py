"""When a result was made, and from which commit of the user's repository."""

import shutil
import subprocess
from datetime import UTC, datetime

from gates.results.result import Result


def stamped(result: Result) -> Result:
    result["date"] = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    if shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        if commit := subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip():
            result["commit"] = commit
    return result
