"""Find and install the Python packages that Slicer does not bundle, without importing any of them."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from lsr_ct.errors import LsrError
from lsr_ct.version import VERSION
from packaging.requirements import Requirement
from packaging.version import Version

TORCH = "torch>=2.2"
ASTRA = "astra-toolbox>=2.5"
OWN_NUMPY = "numpy>=1.26.4,<2"
REQUIRED = (TORCH, "safetensors>=0.4")
FOR_THE_COMMAND = ("tqdm>=4.60", "matplotlib>=3.8", "jinja2>=3.1")
BUNDLED = ("numpy", "scipy", "SimpleITK", "vtk", "pillow", "pydicom", "requests", "packaging", "setuptools", "pip")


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
        raise LsrError("ASTRA has no package for macOS. Set Projector to Built-in under Advanced.")
    absent = [text for text in (*REQUIRED, *extra, *[ASTRA] * (projector == "astra")) if not _is_met(text)]
    return absent + [OWN_NUMPY] * _lacks_own_numpy()


def needs_own_numpy() -> bool:
    """Whether torch predates numpy 2, as the last one for Slicer on macOS does, while Slicer bundles numpy 2."""
    torch, numpy = installed_version("torch"), installed_version("numpy")
    return bool(torch and numpy and Version(torch).release < (2, 3) and Version(numpy).major >= 2)


def own_numpy_folder() -> Path:
    """Where the worker, and nothing else, finds numpy 1."""
    return Path(sysconfig.get_path("purelib")) / "lsr-numpy1"


def install(requirements: Sequence[str]) -> None:
    """Install what `missing` returned. torch goes first, so that nothing else pulls in a build without CUDA."""
    import slicer

    try:
        with _bundled_packages_pinned():
            if TORCH in requirements:
                _install_torch()
            if others := [text for text in requirements if text not in (TORCH, OWN_NUMPY)]:
                slicer.util.pip_install(others)
        importlib.invalidate_caches()
        if _lacks_own_numpy():
            slicer.util.pip_install(["--no-deps", "--upgrade", "--target", str(own_numpy_folder()), OWN_NUMPY])
    except subprocess.CalledProcessError as error:
        raise LsrError(
            f"The packages could not be installed (pip ended with code {error.returncode}). Check the internet "
            "connection and the free disk space; pip's own report is in the Python console."
        ) from error
    if absent := [text for text in requirements if text != OWN_NUMPY and not _is_met(text)]:
        raise LsrError(f"The packages could not be installed ({', '.join(absent)}). Restart Slicer and try again.")


def _is_met(text: str) -> bool:
    requirement = Requirement(text)
    version = installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _lacks_own_numpy() -> bool:
    return needs_own_numpy() and not (own_numpy_folder() / "numpy").is_dir()


def _install_torch() -> None:
    import slicer

    if sys.platform == "darwin":  # there is no CUDA build to choose, and the PyTorch extension would replace numpy
        slicer.util.pip_install([TORCH])
        return
    try:
        import PyTorchUtils
    except ModuleNotFoundError as error:
        raise LsrError(
            "The PyTorch extension is not installed. Install it in the Extensions Manager and restart Slicer."
        ) from error
    with _torch_kept_out():
        PyTorchUtils.PyTorchUtilsLogic().installTorch(
            askConfirmation=False, torchVersionRequirement=str(Requirement(TORCH).specifier)
        )


@contextlib.contextmanager
def _torch_kept_out() -> Iterator[None]:
    """The PyTorch extension imports torch as its last step. Make that import fail, and take the failure for success."""
    loaded = sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
    finally:
        if loaded is None:
            del sys.modules["torch"]


@contextlib.contextmanager
def _bundled_packages_pinned() -> Iterator[None]:
    """Make every pip that starts meanwhile fail sooner than replace a package that Slicer came with."""
    before = os.environ.get("PIP_CONSTRAINT")
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder) / "bundled.txt"
        pins.write_text("".join(f"{name}=={version}\n" for name in BUNDLED if (version := installed_version(name))))
        os.environ["PIP_CONSTRAINT"] = f"{before or ''} {pins.as_uri()}".strip()  # pip splits this at spaces
        try:
            yield
        finally:
            del os.environ["PIP_CONSTRAINT"]
            if before is not None:
                os.environ["PIP_CONSTRAINT"] = before
