import argparse
import os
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
        return exit.value.code, *capsys.readouterr()

    return run


def test_corrects_a_file(batch, tmp_path):
    source, target = tmp_path / "hanche opérée.nrrd", tmp_path / "résultat final.nrrd"
    write_volume(scenes.sample(), source)
    assert batch("--", "metal", source, target, "--slices", "2")[0] == 0
    changed = (read_volume(target).voxels != scenes.sample().voxels).any((1, 2))
    assert changed.tolist() == [False, False, True, False, False]


def test_a_failure_is_the_commands_own(batch, tmp_path):
    code, out, err = batch("metal", tmp_path / "égaré.nrrd", tmp_path / "out.nrrd")
    assert (code, out) == (1, "")
    assert "égaré.nrrd" in err


@pytest.mark.parametrize(("arguments", "words"), [((), "COMMAND"), (("help", "metal"), "--threshold")])
def test_help_needs_no_flag_that_the_launcher_takes(batch, arguments, words):
    code, out, err = batch("--", *arguments)
    assert (code, err) == (0, "")
    assert words in out and "--install-packages" in out


def test_a_missing_package_is_one_line(batch, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tqdm'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    write_volume(scenes.sample(), tmp_path / "in.nrrd")
    code, out, err = batch("metal", tmp_path / "in.nrrd", tmp_path / "out.nrrd")
    assert (code, out, err) == (1, "", "lsr: The package tqdm is missing. Put --install-packages first.\n")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_job_ends_with_the_launcher(batch, tmp_path, temporary, monkeypatch):
    write_volume(scenes.sample(), tmp_path / "in.nrrd")
    monkeypatch.setattr(os, "getppid", lambda: 1 if len(scenes.workers(temporary)) == 2 else 77)
    assert (
        batch("truncation", tmp_path / "in.nrrd", tmp_path / "out.nrrd", "--steps", "9999", "--start", "random")[0]
        == 143
    )
    assert not scenes.workers(temporary)
    assert not list(tmp_path.glob("*out*"))


def test_a_swallowed_geometry_flag_is_explained(batch):
    code, _out, printed = batch("sinogram", "in.npy", "out.nrrd", "--metal")
    assert code == 2
    assert "Write `--scan-geometry FILE`" in printed


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in launcher is a shell script")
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
