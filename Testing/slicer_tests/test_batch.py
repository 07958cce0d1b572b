import argparse
import runpy
import sys

import pytest
from lsr_ct.cli.main import build_parser
from lsr_ct.io.read import read_volume
from lsr_ct.io.write import write_volume
from slicer_tests import scenes

TAKEN_BY_QT = "geometry name title icon style stylesheet reverse session display platform plugin visual widgetcount"


@pytest.fixture
def batch(logic, monkeypatch, capsys):
    """Run the script as Slicer does, in its own `__main__`. It must exit, or Slicer would hang."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [logic.getBatchScriptPath(), *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as exit:
            runpy.run_path(sys.argv[0], run_name="__main__")
        return exit.value.code, "".join(capsys.readouterr())

    return run


def test_corrects_a_file(batch, tmp_path):
    source, target = tmp_path / "hanche opérée.nrrd", tmp_path / "résultat final.nrrd"
    write_volume(scenes.sample(), source)
    assert batch("--", "metal", source, target, "--slices", "2")[0] == 0
    changed = (read_volume(target).voxels != scenes.sample().voxels).any((1, 2))
    assert changed.tolist() == [False, False, True, False, False]


def test_a_failure_is_the_commands_own(batch, tmp_path):
    code, printed = batch("metal", tmp_path / "égaré.nrrd", tmp_path / "out.nrrd")
    assert code == 1
    assert "égaré.nrrd" in printed


def test_a_swallowed_geometry_flag_is_explained(batch):
    code, printed = batch("sinogram", "in.npy", "out.nrrd", "--metal")
    assert code == 2
    assert "Write `--scan-geometry FILE`" in printed


def test_exits_when_the_worker_cannot_start(batch, tmp_path):
    (tmp_path / "Slicer bin" / "PythonSlicer").write_bytes(b"\0")
    assert batch("--version")[0] == 1


def test_every_option_has_a_spelling_that_qt_leaves_alone():
    taken = {f"--{name}" for name in TAKEN_BY_QT.split()}
    parsers, spellings = [build_parser()], []
    for parser in parsers:
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                parsers.extend(action.choices.values())
            elif action.option_strings:
                spellings.append(set(action.option_strings))
    assert {"--geometry", "--scan-geometry"} in spellings
    assert not [names for names in spellings if names <= taken]
