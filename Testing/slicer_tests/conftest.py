"""These tests run inside the Slicer application, or on stand-ins for it around a real MRML scene.

On the stand-ins they run the CMake-staged module, from a path with spaces and accents.
"""

import os
import sys
import tempfile

import lsr_ct  # noqa: F401  (before the staged copy is on the path, so that the other tests keep the checkout's)
import pytest
import slicer
from slicer_tests import scenes
from slicer_tests.stand_ins import staging
from slicer_tests.user import User

IN_SLICER = hasattr(slicer, "app")
if not IN_SLICER:
    from slicer_tests.stand_ins import application, core


@pytest.fixture(scope="session")
def staged(tmp_path_factory):
    return staging.stage(tmp_path_factory.mktemp("slicer") / "Extensions de José")


@pytest.fixture(scope="session")
def running(request, tmp_path_factory):
    """The application. Yields a list that receives each warning and error of its log."""
    complaints = []
    if IN_SLICER:
        import ctk

        model = slicer.app.errorLogModel()

        def note(level):
            if level >= ctk.ctkErrorLogLevel.Warning:
                complaints.append(model.logEntryDescription(model.logEntryCount() - 1))

        assert model.connect("entryAdded(ctkErrorLogLevel::LogLevel)", note)
        slicer.util.mainWindow().resize(1366, 730)
    else:
        core.add_module_folder(request.getfixturevalue("staged"))
        application.start(tmp_path_factory.mktemp("application"), complaints.append)
    return complaints


@pytest.fixture(autouse=True)
def temporary(running, tmp_path, monkeypatch):
    """Slicer's temporary folder, which no test may leave anything in, and its launcher."""
    folder = tmp_path / "Données temporaires"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.chdir(tmp_path)  # on closing a temporary DICOM database, Slicer may make one in the current folder
    if not IN_SLICER:
        launcher = staging.write_launcher(tmp_path / "Slicer bin")
        monkeypatch.setenv(staging.REPLIES, str(tmp_path.parent))
        monkeypatch.setenv("PATH", f"{launcher}{os.pathsep}{os.environ['PATH']}")
    yield folder
    assert not [path.name for path in folder.glob("lsr-*")]


@pytest.fixture
def log(running, monkeypatch):
    """What Slicer's log complains of, and the exceptions that slots and observers swallow. It must end empty."""
    running.clear()
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, trace: running.append(error))
    yield running
    for error in running:
        if isinstance(error, BaseException):
            raise error
    # Slicer logs this by chance, when a new node gets the address of one from a closed scene.
    assert not [line for line in running if "DataNodeCache inconsistency" not in line]


@pytest.fixture
def scene(log):
    yield slicer.mrmlScene
    slicer.util.selectModule("Data")
    slicer.app.processEvents()
    logged = len(log)
    slicer.mrmlScene.Clear()
    slicer.app.processEvents()
    del log[logged:]  # Segment Editor, once it has been opened, logs errors of its own when the scene closes


@pytest.fixture
def logic(scene):
    import LSRCorrection

    return LSRCorrection.LSRCorrectionLogic()


@pytest.fixture
def user(scene):
    return User()


@pytest.fixture
def ct(user):
    """The sample with screws and a whole field, just loaded."""
    return user.load(scenes.sample())
