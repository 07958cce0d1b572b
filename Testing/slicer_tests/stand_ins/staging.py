"""The extension as it would be installed, and the PythonSlicer that comes with it."""

import shlex
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]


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
    launcher.write_text(
        f'#!/bin/sh\n{before}\n{shlex.quote(sys.executable)} "$@"\ncode=$?\n[ $code -gt 128 ] && exit 1\nexit $code\n'
    )
    launcher.chmod(0o755)
    return folder
