import ast
import json
import re
import subprocess
import sys
import types
from xml.etree import ElementTree

import pytest
import slicer
from packaging.requirements import Requirement
from slicer_tests.stand_ins import core
from slicer_tests.stand_ins.staging import REPOSITORY

MODULE = REPOSITORY / "LSRCorrection"


def files(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in found if not re.search(r"__pycache__|\.egg-info|(^|/)\.", path.as_posix())}


def test_every_file_of_the_module_is_packaged(staged):
    assert {path.as_posix() for path in files(MODULE) ^ files(staged)} == {"CMakeLists.txt"}


def test_slicer_finds_one_module_in_the_folder(staged):
    assert [path.name for path in staged.glob("*.py")] == ["LSRCorrection.py"]
    assert not (staged / "LSRCorrection.py").read_text().startswith("#!")


def test_the_catalogue_entry_agrees_with_cmake():
    text = (REPOSITORY / "CMakeLists.txt").read_text()
    cmake = dict(re.findall(r'set\(EXTENSION_(\w+) "(.*)"\)', text))
    entry = json.loads((REPOSITORY / "Resources" / f"{re.search(r'project.(.*).', text)[1]}.json").read_text())
    assert entry["build_dependencies"] == cmake["DEPENDS"].split()
    assert cmake["HOMEPAGE"].startswith(entry["scm_url"].removesuffix(".git"))
    assert "https://doi.org/10.1002/mp.17910" in cmake["DESCRIPTION"]
    for key in ("ICONURL", "SCREENSHOTURLS"):
        assert (REPOSITORY / cmake[key].partition(f"/{entry['scm_revision']}/")[2]).is_file()


def test_slicer_installs_what_the_engine_needs_and_it_lacks():
    from LSRCorrectionLib.logic import packages

    project = pytest.importorskip("tomllib").loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    installed = {Requirement(text).name for text in (*packages.REQUIRED, *packages.FOR_THE_COMMAND)}
    assert not {Requirement(text).name for text in project["dependencies"]} - installed - set(packages.BUNDLED)
    assert {*packages.REQUIRED, *packages.FOR_THE_COMMAND} <= set(project["dependencies"])
    assert project["optional-dependencies"]["astra"] == [packages.ASTRA]


def test_every_control_has_a_tooltip(staged):
    passive = {"QLabel", "QWidget", "qMRMLWidget", "ctkCollapsibleButton"}
    widgets = ElementTree.parse(staged / "Resources/UI/LSRCorrection.ui").iter("widget")
    controls = [widget for widget in widgets if widget.get("class") not in passive]
    assert len(controls) > 30
    assert not [each.get("name") for each in controls if not each.findtext("property[@name='toolTip']/string")]


def test_the_types_name_only_what_exists(staged):
    """The stubs against the real MRML classes and `slicer.util`, and the typed forms against their files."""
    from LSRCorrectionLib.ui import widgets

    def members(node):
        named = (part for part in node.body if isinstance(part, ast.FunctionDef | ast.ClassDef | ast.AnnAssign))
        return [getattr(part, "name", None) or part.target.id for part in named]

    stubs = REPOSITORY / "Testing/slicer_tests/stubs/slicer"
    classes = [node for node in ast.parse((stubs / "__init__.pyi").read_text()).body if isinstance(node, ast.ClassDef)]
    owners = {getattr(slicer, node.name): node for node in classes if node.name.startswith("vtk")}
    owners[slicer.util] = ast.parse((stubs / "util.pyi").read_text())
    assert not [(owner, name) for owner, node in owners.items() for name in members(node) if not hasattr(owner, name)]
    for form, name in ((widgets.Form, "LSRCorrection"), (widgets.SinogramForm, "LSRSinograms")):
        drawn = ElementTree.parse(staged / f"Resources/UI/{name}.ui").iter("widget")
        typed = {(key, kind.rpartition(".")[2]) for key, kind in form.__annotations__.items()}
        assert typed <= {(widget.get("name"), widget.get("class")) for widget in drawn}


def test_translators_are_given_plain_literals(staged):
    trees = [ast.parse(path.read_text()) for path in (*staged.glob("*.py"), *staged.glob("LSRCorrectionLib/*/*.py"))]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    texts = [call.args[0] for call in calls if getattr(call.func, "id", "") == "_"]
    assert texts
    assert all(isinstance(text, ast.Constant) for text in texts)


def test_the_sample_is_registered_with_sample_data(user, staged, monkeypatch):
    sources = []
    logic = types.SimpleNamespace(registerCustomSampleDataSource=lambda **source: sources.append(source))
    monkeypatch.setitem(sys.modules, "SampleData", None)
    core.provide("SampleData", SampleDataLogic=logic)
    monkeypatch.setattr(slicer.modules, "sampledata", object(), raising=False)
    slicer.app.on_startup()
    assert (staged / sources[0]["thumbnailFileName"]).is_file()
    user.go_to("SampleData")
    sources[0]["customDownloader"](sources[0])
    user.click("cancelButton")


SELF_TEST = """
import pathlib, sys
sys.path.append(sys.argv[1])
from slicer_tests.stand_ins import core
staged = pathlib.Path(sys.argv[2])
core.add_module_folder(staged)
kept = core.new_scene(sys.argv[3])
import LSRCorrection
assert not [name for name in sys.modules if name.startswith(("lsr_ct", "SimpleITK"))], "start-up must stay light"
LSRCorrection.LSRCorrectionTest().runTest()
assert pathlib.Path(sys.modules["lsr_ct"].__file__).is_relative_to(staged), "an installed engine won over the module's"
assert not {"torch", "qt", "ctk", "PySide6"} & sys.modules.keys()
core.provide("qt", QObject=object), core.provide("ctk")
import LSRCorrectionLib.ui.panel
assert "torch" not in sys.modules, "the panel imports torch"
"""


def test_the_self_test_passes_with_no_qt_and_no_torch_in_the_process(staged, temporary):
    subprocess.run([sys.executable, "-c", SELF_TEST, REPOSITORY / "Testing", staged, temporary], check=True)
