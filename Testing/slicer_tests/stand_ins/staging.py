"""The extension as it would be installed, and the PythonSlicer that comes with it."""

import shlex
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
REPLIES, REPLAY = "LSR_TEST_REPLIES", "LSR_TEST_REPLAY"
# With REPLAY set, a request that was served before, byte for byte, gets a copy of that reply from the folder REPLIES.
LAUNCHER = """#!/bin/sh
{before}
[ -n "$LSR_TEST_REPLAY" ] && kept="$LSR_TEST_REPLIES/reply $(cat "$2"/*.json "$2"/*.npy | cksum)"
[ -d "$kept" ] && exec cp -R "$kept/." "$2"
{python} "$@"
code=$?
[ -n "$kept" ] && [ $code -eq 0 ] && cp -R "$2" "$kept"
[ $code -gt 128 ] && exit 1
exit $code
"""


def stage(build):
    """Configure the extension with CMake, and return the folder that Slicer would load the module from."""
    slicer_dir = Path(__file__).parent / "cmake"
    options = [f"-DSlicer_DIR={slicer_dir}", "-DBUILD_TESTING=ON"]
    subprocess.run(["cmake", "-S", REPOSITORY, "-B", build, *options], check=True, stdout=subprocess.DEVNULL)
    return build / "staged"


def write_launcher(folder, before=""):
    """Like the real one it keeps the interpreter as a child, and turns a crash into exit code 1."""
    folder.mkdir(parents=True, exist_ok=True)
    launcher = folder / "PythonSlicer"
    launcher.write_text(LAUNCHER.format(before=before, python=shlex.quote(sys.executable)))
    launcher.chmod(0o755)
    return folder
