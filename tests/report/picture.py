"""Makes the manual's picture: python tests/report/picture.py RUN/result.json docs/images/report.png"""

import argparse
import json
import tempfile
from pathlib import Path

from chromium import CHROMIUM, run_chromium

from gates.report import write_run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--height", type=int, default=1300, help="how much of the page to show, in pixels")
    arguments = parser.parse_args()
    if CHROMIUM is None:
        parser.error("Chromium is not on the PATH.")
    with tempfile.TemporaryDirectory() as folder:
        write_run(json.loads(arguments.result.read_bytes()), Path(folder))
        flags = (f"--screenshot={arguments.picture.resolve()}", f"--window-size=1130,{arguments.height}")
        run_chromium(Path(folder) / "report.html", *flags)
