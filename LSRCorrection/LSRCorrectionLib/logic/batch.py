"""Batch mode: hand Slicer's arguments to the `lsr` command in the worker, and pass on what it prints."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Sequence

from lsr_ct.errors import LsrError

from . import packages
from .job import Job
from .runs import install_now

USAGE_ERROR = 2
HELP = f"""In Slicer, write `help` or `help COMMAND` for --help, which Slicer's launcher takes for itself.
Put {packages.INSTALL_FLAG} before the command to install the Python packages that are missing."""


def run_command(arguments: Sequence[str]) -> int:
    """The exit code of `lsr` with these arguments."""
    arguments = list(arguments[1:] if arguments and arguments[0] == "--" else arguments)
    try:
        if arguments[:1] == [packages.INSTALL_FLAG]:
            del arguments[0]
            install_now(packages.missing(extra=packages.FOR_THE_COMMAND))
            if not arguments:
                return 0
        asks_for_help = arguments[:1] in ([], ["help"])
        code = _run([*arguments[1:], "--help"] if asks_for_help else arguments)
    except LsrError as error:
        print(f"lsr: {error}", file=sys.stderr)
        return 1
    if asks_for_help:
        print(f"\n{HELP}")
    if code == USAGE_ERROR:
        print(HELP.splitlines()[0], file=sys.stderr)
    if code == USAGE_ERROR and arguments[0] == "sinogram":
        print("Slicer removes `--geometry FILE` from its arguments. Write `--scan-geometry FILE`.", file=sys.stderr)
    return code


def _run(arguments: list[str]) -> int:
    """Slicer's launcher passes no signal on. When it is terminated, we notice that our parent has changed."""
    launcher = os.getppid()
    with contextlib.closing(Job({"task": "command", "arguments": arguments})) as job:
        code = job.relay(abandoned=lambda: os.getppid() != launcher)
    if code is None:
        return 128 + signal.SIGTERM
    return code if code >= 0 else 128 - code  # killed by a signal, as a shell reports it
