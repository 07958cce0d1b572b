"""Find and install the Python packages that Slicer does not bundle, without importing any of them into Slicer."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from lsr_ct.errors import LsrError
from lsr_ct.record import VERSION
from packaging.requirements import Requirement
from packaging.version import Version

INSTALL_FLAG = "--install-packages"
TORCH = "torch>=2.2"
ASTRA = "astra-toolbox>=2.5"
OWN_NUMPY = "numpy>=1.26.4,<2"
REQUIRED = (TORCH, "safetensors>=0.4", "contourpy>=1.1", "nibabel>=5.2")
FOR_THE_COMMAND = ("tqdm>=4.60", "matplotlib>=3.8", "jinja2>=3.1", "filelock>=3.12")
# Not pip or setuptools: the PyTorch extension's installer needs an older pip, and torch limits setuptools.
BUNDLED = ("numpy", "scipy", "SimpleITK", "vtk", "pillow", "pydicom", "requests", "packaging")
# The wheels for Linux, with those that they bring along, rounded up.
DOWNLOAD_MB = {"torch": 250, "safetensors": 1, "contourpy": 1, "nibabel": 4, "astra-toolbox": 270, "numpy": 20}
CUDA_DOWNLOAD_GB = 3

_CONFLICT = re.compile(r"^The conflict is caused by:\n((?: +.+\n)+)", re.MULTILINE)
_BROKEN_CONNECTION = re.compile(r"after connection broken by '(\w+)")
_ERROR = re.compile(r"^(?:ERROR|error): (?!ResolutionImpossible)(.+)", re.MULTILINE)


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> str:
    """One line for the panel and for bug reports."""
    names = [Requirement(text).name for text in (*REQUIRED, ASTRA)] + ["numpy", "scipy"]
    return ", ".join([f"LSR {VERSION}", *(f"{name} {installed_version(name) or '(not installed)'}" for name in names)])


def missing(projector: str = "torch", extra: Sequence[str] = ()) -> list[str]:
    """The requirements that are absent or too old."""
    if projector == "astra" and sys.platform == "darwin":
        raise LsrError("ASTRA has no package for macOS. Choose the built-in projector.")
    absent = [text for text in (*REQUIRED, *extra, *[ASTRA] * (projector == "astra")) if not _is_met(text)]
    return absent + [OWN_NUMPY] * _lacks_own_numpy()


def needs_own_numpy() -> bool:
    """Whether torch predates numpy 2, as the last one for Slicer on macOS does, while Slicer bundles numpy 2."""
    torch = installed_version("torch")
    numpy = installed_version("numpy")
    return bool(torch and numpy and Version(torch).release < (2, 3) and Version(numpy).major >= 2)


def own_numpy_folder() -> Path:
    """Where the worker, and nothing else, finds numpy 1."""
    return Path(sysconfig.get_path("purelib")) / "lsr-numpy1"


def pins() -> list[str]:
    """Constraints that make pip fail sooner than replace a package that Slicer came with."""
    return [f"{name}=={version}" for name in BUNDLED if (version := installed_version(name))]


def torch_extension() -> str | None:
    """The folder of the PyTorch extension, which picks the build of torch that suits the graphics driver."""
    if sys.platform == "darwin":  # there is no CUDA build to choose, and the extension would replace numpy
        return None
    try:
        import PyTorchUtils
    except ModuleNotFoundError as error:
        raise LsrError(
            "The PyTorch extension is not installed. Install it in the Extensions Manager and restart Slicer."
        ) from error
    return str(Path(PyTorchUtils.__file__).parent)


def install(requirements: Sequence[str], pinned: Sequence[str], extension: str | None, folder: Path) -> None:
    """Install what `missing` returned. torch goes first, so that nothing else pulls in a build without CUDA.

    This runs in the worker. There Slicer's own pip functions, which the extension calls, can open no dialog, and the
    extension's closing import of torch stays out of Slicer.
    """
    constraints = folder / "bundled.txt"
    constraints.write_text("\n".join(pinned))
    usual = os.environ.get("PIP_CONSTRAINT", "")
    os.environ["PIP_CONSTRAINT"] = f"{usual} {constraints.as_uri()}".strip()  # pip splits this at spaces
    others = [text for text in requirements if text != OWN_NUMPY]
    if extension:
        others.remove(TORCH)
        importlib.import_module("slicer.util")  # the extension counts on the application to have done this
        sys.path.append(extension)
        installer = importlib.import_module("PyTorchUtils").PyTorchUtilsLogic()
        installer.installTorch(askConfirmation=False, torchVersionRequirement=str(Requirement(TORCH).specifier))
    if others:
        _pip_install(*others)
    os.environ["PIP_CONSTRAINT"] = usual
    importlib.invalidate_caches()
    if _lacks_own_numpy():
        _pip_install("--no-deps", "--upgrade", "--target", str(own_numpy_folder()), OWN_NUMPY)


def pips_cause(log: str) -> str | None:
    """Why pip failed, in its own words, and what to do; `None` if the log shows no failure of pip."""
    if conflict := _CONFLICT.search(log):
        demands = "; ".join(line.strip() for line in conflict[1].splitlines())
        return f"pip found a conflict: {demands}. LSR never replaces a package that Slicer came with. Please report it."
    if not (errors := _ERROR.findall(log)):
        return None
    said = f"pip says: {errors[-1].strip().rstrip('.')}."
    if broken := _BROKEN_CONNECTION.search(log):
        return f"pip could not reach its server ({broken[1]}). Check the connection and the proxy. {said}"
    return f"{said} Its whole report is in the log, under Help > Report a Bug."


def _pip_install(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", *arguments], stdin=subprocess.DEVNULL, check=True)


def _is_met(text: str) -> bool:
    requirement = Requirement(text)
    version = installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _lacks_own_numpy() -> bool:
    return needs_own_numpy() and not (own_numpy_folder() / "numpy").is_dir()
