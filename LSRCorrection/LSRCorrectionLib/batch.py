"""Batch mode: hand Slicer's arguments to the `lsr` command in the worker, and pass on what it prints."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence

from lsr_ct.errors import LsrError

from . import packages
from .process import start_worker, stop_worker

INSTALL_FLAG = "--install-packages"
USAGE_ERROR = 2


def run_command(arguments: Sequence[str]) -> int:
    """The exit code of `lsr` with these arguments."""
    arguments = list(arguments[1:] if arguments and arguments[0] == "--" else arguments)
    if arguments[:1] == [INSTALL_FLAG]:
        del arguments[0]
        try:
            packages.install(packages.missing(extra=packages.FOR_THE_COMMAND))
        except LsrError as error:
            print(error, file=sys.stderr)
            return 1
        if not arguments:
            return 0
    process = start_worker(["command", *arguments], subprocess.PIPE)
    assert process.stdout
    try:
        with process.stdout as lines:
            for line in lines:
                print(line.decode(errors="replace").rstrip())
        code = process.wait()
    finally:
        stop_worker(process)
    if code == USAGE_ERROR and arguments[:1] == ["sinogram"]:
        print("Slicer removes `--geometry FILE` from its arguments. Write `--scan-geometry FILE`.", file=sys.stderr)
    if code and (absent := packages.missing(extra=packages.FOR_THE_COMMAND)):
        print(f"Missing packages: {', '.join(absent)}. Put {INSTALL_FLAG} before the command.", file=sys.stderr)
    return code if code >= 0 else 128 - code  # killed by a signal, as a shell reports it
