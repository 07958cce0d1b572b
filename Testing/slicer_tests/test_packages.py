"""Installing. Nothing is downloaded: pip is a recorder here, or the real one with no index."""

import os
import subprocess
import sys
import zipfile

import pytest
import slicer
from lsr_ct.errors import LsrError
from slicer_tests import scenes
from slicer_tests.stand_ins import core


@pytest.fixture
def site(monkeypatch, tmp_path):
    """A fresh Slicer's packages, and the installs that happen to them."""
    from LSRCorrectionLib import packages

    class Site:
        versions = {"numpy": "2.4.6", "scipy": "1.17.1"}  # noqa: RUF012
        calls = []  # noqa: RUF012
        newest_torch = "2.9.0+cu128"

        def pip_install(self, arguments):
            self.calls.append(arguments)
            if "--target" in arguments:
                (packages.own_numpy_folder() / "numpy").mkdir(parents=True)
                return
            for name in (packages.Requirement(text).name for text in arguments):
                self.versions[name] = self.newest_torch if name == "torch" else "99"

    class PyTorchUtilsLogic:
        def installTorch(self, askConfirmation=False, forceComputationBackend=None, torchVersionRequirement=None):
            site.calls.append(f"PyTorch extension {torchVersionRequirement}")
            site.versions["torch"] = site.newest_torch
            import torch

            return torch

    site = Site()
    monkeypatch.setattr(packages, "installed_version", site.versions.get)
    monkeypatch.setattr(packages, "own_numpy_folder", lambda: tmp_path / "numpy one")
    monkeypatch.setattr(slicer.util, "pip_install", site.pip_install)
    monkeypatch.setitem(sys.modules, "PyTorchUtils", None)
    core.provide("PyTorchUtils", PyTorchUtilsLogic=PyTorchUtilsLogic)
    return site


def test_torch_comes_first_through_its_extension_and_is_not_imported(site, logic, monkeypatch):
    from LSRCorrectionLib import packages

    monkeypatch.delitem(sys.modules, "torch", raising=False)
    logic.installPackages()
    assert site.calls == ["PyTorch extension >=2.2", list(packages.REQUIRED[1:])]
    assert "torch" not in sys.modules
    assert "PIP_CONSTRAINT" not in os.environ
    assert packages.missing() == []


def test_a_torch_that_is_too_old_is_missing(site):
    from LSRCorrectionLib import packages

    site.versions["torch"] = "1.8.1"
    assert packages.TORCH in packages.missing()


def test_a_checkout_without_the_pytorch_extension_says_so(site, logic):
    sys.modules["PyTorchUtils"] = None
    with pytest.raises(LsrError, match="Extensions Manager"):
        logic.installPackages()


def test_on_macos_the_worker_alone_gets_numpy_1(site, logic, monkeypatch):
    from LSRCorrectionLib import packages
    from LSRCorrectionLib.runs import Sample

    site.newest_torch = "2.2.2"
    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        logic.installPackages()
        assert packages.missing() == []
        with pytest.raises(LsrError, match="no package for macOS"):
            packages.missing("astra")
    assert site.versions["numpy"] == "2.4.6"
    assert site.calls[0] == [packages.TORCH]
    (packages.own_numpy_folder() / "numpy" / "__init__.py").write_text("raise SystemExit('this is the own numpy')")
    with pytest.raises(LsrError, match="this is the own numpy"):
        Sample().finish()


def test_pip_may_not_replace_a_bundled_package(logic, monkeypatch, tmp_path):
    from LSRCorrectionLib import packages

    pytest.importorskip("pip")
    for name, needs in (("greedy", "Requires-Dist: numpy==0.1\n"), ("numpy", "")):
        with zipfile.ZipFile(tmp_path / f"{name}-0.1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(
                f"{name}-0.1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.1\n{needs}"
            )
            wheel.writestr(f"{name}-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    reports = []

    def pip_install(arguments):
        offline = ["--dry-run", "--no-index", "--disable-pip-version-check", "--find-links", tmp_path]
        reports.append(
            subprocess.run([sys.executable, "-m", "pip", "install", *offline, *arguments], capture_output=True)
        )
        reports[-1].check_returncode()

    monkeypatch.setattr(slicer.util, "pip_install", pip_install)
    with pytest.raises(LsrError, match="could not be installed"):
        packages.install(["greedy"])
    assert b"(constraint) numpy==" in reports[0].stdout


def test_the_panel_asks_once_and_respects_a_no(site, user):
    scenes.add(scenes.sample())
    user.look()
    assert "torch (not installed)" in user.ui.versionsLabel.text
    user.agrees = False
    user.click("applyButton")
    assert not site.calls
    assert user.ui.statusLabel.text.startswith("Nothing was installed")
    user.agrees = True
    for _ in range(2):
        user.click("applyButton")
        user.click("cancelButton")
    assert len(user.questions) == 2
    assert "torch 2.9.0" in user.ui.versionsLabel.text
