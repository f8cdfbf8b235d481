"""The command line, and its exit code: 0 promote, 1 reject, 2 bad input or config, 3 a fault."""

import argparse
import os
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gates import __version__
from gates.common import passwords
from gates.common.errors import InputError
from gates.config.app import App, folder_despite_errors
from gates.formats.registry import HEAD_ONLY, weight_formats
from gates.launch import folders
from gates.launch.drive import drive
from gates.launch.faults import describe
from gates.launch.merge import clear_output, merge
from gates.launch.outcome import conclude_error
from gates.launch.signals import stopping_on_signals
from gates.launch.stamp import stamped
from gates.results.result import error_result
from gates.settings.policy import ROLES, ROUTED_ROLES

EXAMPLES = """\
examples:
  gates policy=lossless                     may this policy replace bf16?
  gates policy=block_fp8_all gate=quality   judge by the logits, not by equal tokens
  gates policy.weights.down=row_fp8 policy.layers.3.down=bf16
  gates model.path=ORG/MODEL prompts.file=prompts.txt device=cuda
  gates policy=block_fp8_all mode=trace     find the layer and op that diverge
  gates -m 'policy=glob(*)'                 a sweep over every policy
  gates merge cells/* --output merged       one report from the cells of a CI matrix
  gates -cd my_conf +experiment=nightly     the settings in my_conf/experiment/nightly.yaml
  gates --cfg job                           print every setting
  eval "$(gates -sc install=bash)"          complete overrides with the Tab key

exit codes: 0 promote, 1 reject, 2 bad input or config, 3 a fault"""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    with stopping_on_signals():
        try:
            return _merge(arguments[1:]) if arguments[:1] == ["merge"] else _gate(arguments)
        except (Exception, KeyboardInterrupt) as exception:
            # Python's own exit code for an exception is 1, which would read as a rejection.
            return conclude_error(describe(exception))
        finally:
            passwords.forget()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{passwords.masked(message)}. `{self.prog} --help` lists the options.")


def _gate(arguments: list[str]) -> int:
    parser = _parser()
    try:
        options = parser.parse_intermixed_args(arguments)
        if not _only_informs(options):
            plan = App(options.config_dir, options.config_name).plan(options.overrides, options.multirun)
    except (Exception, KeyboardInterrupt) as exception:
        _replace_stale_result(_readable_part(arguments), exception)
        raise
    if not _only_informs(options):
        return drive(plan)
    try:
        _inform(parser, options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
    return 0


def _only_informs(options: argparse.Namespace) -> bool:
    return bool(options.help or options.cfg or options.info or options.shell_completion)


def _readable_part(arguments: list[str]) -> argparse.Namespace:
    """The options of a command line that may be mistyped or cut off."""
    words = [word for word in arguments if word != "--version"]
    words = [word for at, word in enumerate(words) if not word.startswith("-") or _parses(words, at)]
    options, rest = _parser().parse_known_intermixed_args(words)
    options.overrides += [word for word in rest if not word.startswith("-")]
    return options


def _parses(words: list[str], at: int) -> bool:
    """The flag at that index does, with its value if one follows."""
    value = [word for word in words[at + 1 : at + 2] if not word.startswith("-")]
    with suppress(InputError):
        return bool(_parser().parse_known_args([words[at], *value]))
    return False


def _replace_stale_result(options: argparse.Namespace, exception: BaseException) -> None:
    """A CI job reads the folder that it named, also after a run that never started."""
    folder = folder_despite_errors(
        options.config_dir, options.config_name, options.overrides, options.multirun
    )
    if folder and not _only_informs(options):
        with suppress(InputError), folders.claimed(folder):
            folders.clear(folder)
            folders.record(stamped(error_result(describe(exception))), folder)


def _inform(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.shell_completion:
        *typed, word = os.environ.get("COMP_LINE", "").split(" ")
        line = _readable_part([os.path.expanduser(each) for each in typed[1:]])  # noqa: PTH111
        App(line.config_dir, line.config_name).complete(options.overrides, "" if word[:1] == "-" else word)
        return
    app = App(options.config_dir, options.config_name)
    if options.help:
        choices = {
            "policy=, baseline=": app.choices("policy"),
            "model=": app.choices("model"),
            "prompts=": app.choices("prompts"),
            "gate=": app.choices("gate"),
            "+experiment=": app.choices("experiment"),
            "mode=": ("gate", "trace", "rank", "search"),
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
        print(parser.format_help(), "choices:", *lines, "", EXAMPLES, sep="\n")
    elif options.cfg:
        print(app.show(options.overrides, options.cfg, options.package, options.resolve), end="")
    else:
        app.show_info(options.overrides, options.info)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "gates",
        usage="gates [options] [KEY=VALUE ...]\n       gates merge FOLDER ... --output FOLDER",
        description="Decides whether a cheaper way to run an LLM may ship.",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a Hydra override")
    add("-h", "--help", action="store_true", help="show this help")
    add("--version", action="version", version=f"gates {__version__}", help="show the version")
    add("-m", "--multirun", action="store_true", help="sweep over values such as policy=a,b")
    add(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="your own configs, such as DIR/policy/NAME.yaml",
    )
    add("-cn", "--config-name", default="config", metavar="NAME", help="start from DIR/NAME.yaml")
    add("-c", "--cfg", choices=("job", "hydra", "all"), help="print the config, and run nothing")
    add("-p", "--package", metavar="KEY", help="with --cfg: only this section")
    add("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    topics = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
    add("-i", "--info", nargs="?", const="all", choices=topics, metavar="TOPIC", help="Hydra's diagnostics")
    add("-sc", "--shell-completion", action="store_true", help="with install=bash, zsh or fish: its script")
    return parser


def _merge(arguments: list[str]) -> int:
    parser = _Parser(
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
        lenient = _Parser("gates merge", add_help=False, allow_abbrev=False)
        lenient.add_argument("-o", "--output", nargs="?", type=Path)
        if output := lenient.parse_known_args(arguments)[0].output:
            clear_output(output)
        raise
    return merge(options.cells, options.output, options.count)
