"""The entry point: parse, run, and turn every expected failure into one line and an exit code."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..errors import LsrError
from ..version import VERSION

COMMANDS = ()


class Parser(argparse.ArgumentParser):
    """Reports a wrong command line in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"lsr: {message}. See '{self.prog} --help'.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="lsr", description="Remove metal and truncation artifacts from CT.")
    parser.add_argument("--version", action="version", version=f"lsr {VERSION}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except LsrError as error:
        print(f"lsr: {error}", file=sys.stderr)
        return 1


def run() -> NoReturn:
    sys.exit(main())
