import ast
import json
import re
from xml.etree import ElementTree

import pytest
from packaging.requirements import Requirement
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
    for key in ("ICONURL", "SCREENSHOTURLS"):
        assert (REPOSITORY / cmake[key].partition(f"/{entry['scm_revision']}/")[2]).is_file()


def test_slicer_installs_what_the_engine_needs_and_it_lacks():
    from LSRCorrectionLib import packages

    project = pytest.importorskip("tomllib").loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    installed = {Requirement(text).name for text in (*packages.REQUIRED, *packages.FOR_THE_COMMAND)}
    assert not {Requirement(text).name for text in project["dependencies"]} - installed - set(packages.BUNDLED)
    assert set(packages.REQUIRED) <= set(project["dependencies"])
    assert project["optional-dependencies"]["astra"] == [packages.ASTRA]


def test_every_control_has_a_tooltip(staged):
    passive = {"QLabel", "QWidget", "qMRMLWidget", "ctkCollapsibleButton"}
    widgets = ElementTree.parse(staged / "Resources/UI/LSRCorrection.ui").iter("widget")
    controls = [widget for widget in widgets if widget.get("class") not in passive]
    assert len(controls) > 30
    assert not [each.get("name") for each in controls if not each.findtext("property[@name='toolTip']/string")]


def test_translators_are_given_plain_literals(staged):
    trees = [ast.parse(path.read_text()) for path in (*staged.glob("*.py"), *staged.glob("LSRCorrectionLib/*.py"))]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    texts = [call.args[0] for call in calls if getattr(call.func, "id", "") == "_"]
    assert texts
    assert all(isinstance(text, ast.Constant) for text in texts)
