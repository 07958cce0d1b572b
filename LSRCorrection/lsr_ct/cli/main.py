"""The entry point: parse, run, and turn every expected failure into one line and an exit code."""

from __future__ import annotations

import argparse
import gc
import io
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from ..device import tune_process
from ..errors import explain
from ..record import VERSION
from . import correct, demo, evaluate, simulate, train

COMMANDS = (correct, demo, simulate, train, evaluate)


class Parser(argparse.ArgumentParser):
    """Reports a wrong command line in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"lsr: {message}. See '{self.prog} --help'.\n")


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised like Ctrl-C so that the same clean-up runs."""


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="lsr",
        description="Remove metal and truncation artifacts from CT.",
        epilog="Research software, not for diagnosis. Anatomy outside the measured field is generated.",
    )
    parser.add_argument("--version", action="version", version=f"lsr {VERSION}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    try:
        arguments = build_parser().parse_args(argv)
    except SystemExit as ended:
        return int(ended.code or 0)
    try:
        return arguments.run(arguments) or 0
    except KeyboardInterrupt as stop:
        print("lsr: Stopped. No partial file is left.", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    except Exception as error:
        if (line := explain(error)) is None:
            raise
        print(f"lsr: {line}", file=sys.stderr)
        return 1


def run() -> NoReturn:
    """Run as a process of its own."""
    tune_process()
    signal.signal(signal.SIGTERM, terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path that the console cannot show is no failure.
    code = main()
    gc.freeze()  # Collecting all of torch's objects on the way out takes 0.2 s.
    sys.exit(code)


def terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise Terminated
