"""Installing. pip is the real one, in a dry run on a folder of empty wheels, so nothing is downloaded or changed."""

import sys
import types
import zipfile

import pytest
import slicer
from lsr_ct.errors import LsrError

# Like the real extension, it installs a tool that needs an older pip, and imports torch as its last step.
PYTORCH_UTILS = """
import subprocess, sys

class PyTorchUtilsLogic:
    def installTorch(self, askConfirmation=False, forceComputationBackend=None, torchVersionRequirement=None):
        assert not askConfirmation
        print("PyTorch extension", torchVersionRequirement)
        subprocess.run([sys.executable, "-m", "pip", "install", "light-the-torch"], check=True)
"""
WHEELS = {
    "light_the_torch": ("pip==0.1", "setuptools==0.1"),
    "greedy": ("numpy==0.1",),
    **dict.fromkeys(("pip", "setuptools", "numpy"), ()),
}


@pytest.fixture
def versions(monkeypatch, tmp_path):
    """What Slicer believes is installed: all but torch."""
    from LSRCorrectionLib.logic import packages

    pytest.importorskip("pip")
    for name, needs in WHEELS.items():
        with zipfile.ZipFile(tmp_path / f"{name}-0.1-py3-none-any.whl", "w") as wheel:
            lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 0.1", *map("Requires-Dist: {}".format, needs)]
            wheel.writestr(f"{name}-0.1.dist-info/METADATA", "\n".join(lines))
            wheel.writestr(f"{name}-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    for name in ("DRY_RUN", "NO_INDEX", "DISABLE_PIP_VERSION_CHECK"):
        monkeypatch.setenv(f"PIP_{name}", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri())
    (tmp_path / "PyTorchUtils.py").write_text(PYTORCH_UTILS)
    monkeypatch.setitem(sys.modules, "PyTorchUtils", types.SimpleNamespace(__file__=tmp_path / "PyTorchUtils.py"))
    versions, installed = {"torch": None}, packages.installed_version
    monkeypatch.setattr(packages, "installed_version", lambda name: versions.get(name, installed(name)))
    return versions


def test_torch_comes_through_its_extension_which_may_change_pip_and_setuptools(versions, logic, capsys):
    logic.installPackages()
    printed = capsys.readouterr().out
    assert "PyTorch extension >=2.2" in printed
    assert "Would install light_the_torch-0.1 pip-0.1 setuptools-0.1" in printed.replace("light-the-", "light_the_")


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ("greedy", r"conflict: greedy 0.1 depends on numpy==0.1; .*\(constraint\) numpy=="),
        ("absent", "pip says: No matching distribution found for absent"),
    ],
)
def test_pip_may_not_replace_a_bundled_package_and_its_own_cause_is_given(versions, log, wanted, cause):
    from LSRCorrectionLib.logic.runs import install_now

    with pytest.raises(LsrError, match=f"could not be installed.*{cause}") as failure:
        install_now([wanted])
    assert "connection" not in str(failure.value)
    assert wanted in log.pop()


def test_a_broken_connection_is_named():
    from LSRCorrectionLib.logic.packages import pips_cause

    log = (
        "WARNING: Retrying (Retry(total=0)) after connection broken by 'ProxyError('Cannot connect to proxy.')': /x/\n"
        "ERROR: No matching distribution found for torch>=2.2\n"
    )
    assert pips_cause(log).startswith("pip could not reach its server (ProxyError).")


def test_a_torch_that_is_too_old_is_missing(versions):
    from LSRCorrectionLib.logic import packages

    versions["torch"] = "1.8.1"
    assert packages.TORCH in packages.missing()


def test_a_checkout_without_the_pytorch_extension_says_so(versions, logic):
    sys.modules["PyTorchUtils"] = None
    with pytest.raises(LsrError, match="Extensions Manager"):
        logic.installPackages()


def test_on_macos_the_worker_alone_gets_numpy_1(versions, logic, log, monkeypatch, tmp_path):
    from LSRCorrectionLib.logic import packages

    calls = []
    monkeypatch.setattr(packages, "own_numpy_folder", lambda: tmp_path / "numpy one")
    monkeypatch.setattr(packages, "_pip_install", lambda *given: (calls.append(given), versions.update(torch="2.2.2")))
    monkeypatch.setenv("PIP_CONSTRAINT", "")
    versions["numpy"] = "2.4.6"
    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        packages.install(packages.missing(), packages.pins(), packages.torch_extension(), tmp_path)
        with pytest.raises(LsrError, match="no package for macOS"):
            packages.missing("astra")
    assert calls[0] == (packages.TORCH,)
    assert calls[1][-3:] == ("--target", str(tmp_path / "numpy one"), packages.OWN_NUMPY)
    (tmp_path / "numpy one" / "numpy").mkdir(parents=True)
    (tmp_path / "numpy one" / "numpy" / "__init__.py").write_text("raise SystemExit('this is the own numpy')")
    with pytest.raises(LsrError, match="this is the own numpy"):
        logic.loadSample()
    log.clear()


def test_the_panel_asks_for_what_is_missing_respects_a_no_and_goes_on_after_a_yes(versions, user, ct, monkeypatch):
    questions, answers = [], [False, False, True]
    monkeypatch.setattr(slicer.util, "confirmOkCancelDisplay", lambda text: questions.append(text) or answers.pop(0))
    assert "torch (not installed)" in user.ui.versionsLabel.text
    user.click("applyButton")
    assert user.ui.statusLabel.text.startswith("Nothing was installed")
    versions.clear()
    versions["safetensors"] = None
    user.click("applyButton")
    assert [question.splitlines()[2:] for question in questions] == [
        ["torch: about 250 MB, or 3 GB with an NVIDIA card"],
        ["safetensors: about 1 MB"],
    ]
    assert user.run_quickly()
