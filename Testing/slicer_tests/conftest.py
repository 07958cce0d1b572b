"""Every test here runs the CMake-staged module, from a path with spaces and accents, on a real MRML scene."""

import functools
import os
import sys
import tempfile

import lsr_ct  # noqa: F401  (before the staged copy is on the path, so that the other tests keep the checkout's)
import pytest

slicer = pytest.importorskip("slicer")
pytest.importorskip("PySide6")

import vtk  # noqa: E402
from slicer_tests.stand_ins import core, staging  # noqa: E402
from slicer_tests.stand_ins.user import User  # noqa: E402


@pytest.fixture(scope="session")
def staged(tmp_path_factory):
    folder = staging.stage(tmp_path_factory.mktemp("slicer") / "Extensions de José")
    core.add_module_folder(folder)
    return folder


@pytest.fixture(autouse=True)
def temporary(staged, tmp_path, monkeypatch):
    """Slicer's temporary folder, which no test may leave anything in, and its launcher."""
    folder = tmp_path / "Données temporaires"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("PATH", f"{staging.write_launcher(tmp_path / 'Slicer bin')}{os.pathsep}{os.environ['PATH']}")
    yield folder
    assert not [path.name for path in folder.glob("lsr-*")]


@pytest.fixture
def application_logic(tmp_path, monkeypatch):
    """A new scene. The test fails on any exception that a slot or an observer swallowed, and on any VTK error."""
    swallowed, window, usual = [], vtk.vtkStringOutputWindow(), vtk.vtkOutputWindow.GetInstance()
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, trace: swallowed.append(error))
    vtk.vtkOutputWindow.SetInstance(window)
    for name in ("mrmlScene", "modules"):
        monkeypatch.setattr(slicer, name, None, raising=False)
    yield core.new_scene(tmp_path)
    vtk.vtkOutputWindow.SetInstance(usual)
    if swallowed:
        raise swallowed[0]
    assert "ERROR" not in window.GetOutput(), window.GetOutput()


@pytest.fixture
def scene(application_logic):
    return slicer.mrmlScene


@pytest.fixture
def logic(scene):
    import LSRCorrection

    return LSRCorrection.LSRCorrectionLogic()


@pytest.fixture
def open_panel(application_logic, monkeypatch):
    users = []

    def open_it(main_window=True):
        users.append(User(application_logic, functools.partial(monkeypatch.setattr, raising=False), main_window))
        return users[-1]

    yield open_it
    for each in users:
        each.quit()


@pytest.fixture
def user(open_panel):
    return open_panel()
