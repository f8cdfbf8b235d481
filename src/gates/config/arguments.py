"""The command line's options, apart from what its overrides mean."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gates.common.errors import InputError
from gates.common.passwords import masked


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{masked(message)}. `{self.prog} --help` lists the options.")


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        "gates",
        usage="gates [options] [KEY=VALUE ...]\n       gates merge FOLDER ... --output FOLDER",
        description="Decides whether a cheaper way to run an LLM may ship.",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a Hydra override")
    add("-h", "--help", action="store_true", help="show this help")
    add("--version", action="store_true", help="show the version")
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


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = make_parser()
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:  # without its value, as in `--api-key=KEY`
        parser.error(f"There is no option {unknown[0].partition('=')[0]}")
    return options


def only_informs(options: argparse.Namespace) -> bool:
    return bool(options.help or options.version or options.cfg or options.info or options.shell_completion)


def readable_part(arguments: Sequence[str]) -> argparse.Namespace:
    """The options of a command line that may be mistyped or cut off, without those that do not parse."""
    words = [word for at, word in enumerate(arguments) if not word.startswith("-") or _parses(arguments, at)]
    options, rest = make_parser().parse_known_intermixed_args(words)
    options.overrides += [word for word in rest if not word.startswith("-")]
    return options


def _parses(words: Sequence[str], at: int) -> bool:
    """Whether the flag at that index parses, with its value if one follows."""
    value = [word for word in words[at + 1 : at + 2] if not word.startswith("-")]
    with suppress(InputError):
        return bool(make_parser().parse_known_args([words[at], *value]))
    return False
