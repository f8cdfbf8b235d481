"""The command line, and its exit code: 0 promote, 1 reject, 2 bad input or config, 3 a fault."""

import argparse
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from gates import __version__, report
from gates.api import run_jobs
from gates.common.errors import InputError
from gates.common.process import restoring_environment
from gates.common.progress import say
from gates.config.app import App
from gates.config.arguments import Parser, make_parser, only_informs, parse_arguments, readable_part
from gates.config.hydra_adapter import own_hydra_state
from gates.formats.registry import HEAD_ONLY, weight_formats
from gates.launch.faults import describe
from gates.launch.merge import clear_output, merge
from gates.launch.signals import stopping_on_signals
from gates.report.outcome import job_exit_code
from gates.settings.policy import ROLES, ROUTED_ROLES
from gates.settings.run import MODES

EXAMPLES = """\
examples:
  gates policy=lossless                     may this policy replace bf16?
  gates policy=block_fp8_all gate=release   judge a lossy candidate by its KL
  gates policy.weights.down=row_fp8 policy.layers.3.down=bf16
  gates model.path=ORG/MODEL prompts.file=prompts.txt device=cuda
  gates policy=block_fp8_all mode=trace     find the layer and op that diverge
  gates mode=selfcheck policy.server.url=URL  is this deployment broken?
  gates -m 'policy=glob(*)'                 a sweep over every policy
  gates merge cells/* --output merged       one report from the cells of a CI matrix
  gates -cd my_conf +experiment=nightly     the settings in my_conf/experiment/nightly.yaml
  gates --cfg job                           print every setting
  eval "$(gates -sc install=bash)"          complete overrides with the Tab key

exit codes: 0 promote, 1 reject, 2 bad input or config, 3 a fault"""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    with stopping_on_signals(), restoring_environment(), own_hydra_state():
        try:
            if arguments[:1] == ["merge"]:
                return _merge(arguments[1:])
            return _inform(arguments) if only_informs(readable_part(arguments)) else _gate(arguments)
        except (Exception, KeyboardInterrupt) as exception:
            # Python's own exit code for an exception is 1, which would read as a rejection.
            error = describe(exception)
            say(error.get("traceback", "") + f"Error: {error['message']}")
            return 2 if error["kind"] == "input" else 3


def _gate(arguments: list[str]) -> int:
    plan, jobs = run_jobs(arguments)
    if plan.is_sweep:
        report.print_summary(jobs, plan.folder)
    else:
        report.print_run(jobs[0].result, plan.folder)
    return max(job_exit_code(job.result) for job in jobs)


def _inform(arguments: list[str]) -> int:
    try:
        _print_information(parse_arguments(arguments))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
    return 0


def _print_information(options: argparse.Namespace) -> None:
    if options.version:
        print(f"gates {__version__}")
        return
    if options.shell_completion:
        *typed, word = os.environ.get("COMP_LINE", "").split(" ")
        line = readable_part([os.path.expanduser(each) for each in typed[1:]])  # noqa: PTH111
        App(line.config_dir, line.config_name).complete(options.overrides, "" if word[:1] == "-" else word)
        return
    app = App(options.config_dir, options.config_name)
    if options.help:
        choices = {
            "policy=, baseline=, incumbent=": app.choices("policy"),
            "model=": app.choices("model"),
            "prompts=": app.choices("prompts"),
            "gate=": app.choices("gate"),
            "+experiment=": app.choices("experiment"),
            "mode=": MODES,
            "device=": ("auto", "cuda", "cuda:N", "cpu"),
            "policy.weights.ROLE=": (*weight_formats(), "module.YourFormat"),
            "  where ROLE is": ROLES,
            "  or, with experts": ROUTED_ROLES,
            "policy.head=": (*weight_formats(), *HEAD_ONLY),
        }
        lines = [
            textwrap.fill(", ".join(names), 100, initial_indent=f"  {key:22}", subsequent_indent=" " * 24)
            for key, names in choices.items()
            if names
        ]
        print(make_parser().format_help(), "choices:", *lines, "", EXAMPLES, sep="\n")
    elif options.cfg:
        print(app.show(options.overrides, options.cfg, options.package, options.resolve), end="")
    else:
        app.show_info(options.overrides, options.info)


def _merge(arguments: list[str]) -> int:
    parser = Parser(
        "gates merge",
        description="Merge the folders of runs and sweeps into one summary, and exit with the highest code.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("cells", nargs="+", type=Path, metavar="FOLDER", help="a missing or damaged one is a fault")
    add("-o", "--output", required=True, type=Path, metavar="FOLDER", help="where the summary goes")
    add("--count", type=int, metavar="N", help="how many folders there must be, where a wildcard names them")
    try:
        options = parser.parse_intermixed_args(arguments)
    except InputError:
        lenient = Parser("gates merge", add_help=False, allow_abbrev=False)
        lenient.add_argument("-o", "--output", nargs="?", type=Path)
        if output := lenient.parse_known_args(arguments)[0].output:
            clear_output(output)
        raise
    return merge(options.cells, options.output, options.count)
