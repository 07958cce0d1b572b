"""The `lsr` command, run through Slicer:

    Slicer --no-splash --no-main-window --python-script LSRBatch.py -- metal INPUT OUTPUT

Slicer does not quit when a script fails, so the module is imported only where a failure is caught.
"""

import contextlib
import os
import signal
import sys
import traceback
from pathlib import Path

USAGE_ERROR = 2
ON_HELP = "In Slicer, write `help` or `help COMMAND` for --help, which Slicer's launcher takes for itself."
ON_GEOMETRY = "Slicer removes `--geometry FILE` from its arguments. Write `--scan-geometry FILE`."


def main(arguments: list[str]) -> int:
    """Install what is missing if that is asked for, run the command, and return its exit code."""
    from LSRCorrectionLib.logic import packages, runs  # isort: skip  (puts our own engine first on the path)
    from lsr_ct.errors import LsrError

    try:
        if arguments[:1] == [packages.INSTALL_FLAG]:
            runs.install_now(packages.missing(extra=packages.FOR_THE_COMMAND))
            return main(arguments[1:]) if arguments[1:] else 0
        asks_for_help = arguments[:1] in ([], ["help"])
        code = relay([*arguments[1:], "--help"] if asks_for_help else arguments)
    except LsrError as error:
        print(f"lsr: {error}", file=sys.stderr)
        return 1
    if asks_for_help:
        print(f"\n{ON_HELP}")
        print(f"Put {packages.INSTALL_FLAG} before the command to install the Python packages that are missing.")
    if code == USAGE_ERROR:
        print(ON_HELP, file=sys.stderr)
    if code == USAGE_ERROR and arguments[0] == "sinogram":
        print(ON_GEOMETRY, file=sys.stderr)
    return code


def relay(arguments: list[str]) -> int:
    """Run `lsr` in the worker, and pass on what it prints.

    Slicer's launcher passes no signal on. When it is terminated, we notice that our parent has changed.
    """
    from LSRCorrectionLib.logic.job import Job

    launcher = os.getppid()
    with contextlib.closing(Job.start("command", {"arguments": arguments})) as job:
        code = job.relay(abandoned=lambda: os.getppid() != launcher)
    if code is None:
        return 128 + signal.SIGTERM
    return code if code >= 0 else 128 - code  # killed by a signal, as a shell reports it


if __name__ == "__main__":
    code = 1
    try:
        sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
        code = main(sys.argv[2:] if sys.argv[1:2] == ["--"] else sys.argv[1:])
    except BaseException:
        traceback.print_exc()
    finally:
        sys.exit(code)
