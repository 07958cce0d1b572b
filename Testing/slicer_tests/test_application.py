"""Start the real application, if the variable `SLICER` names its launcher. It needs LSR's packages and pytest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from lsr_ct.io.write import write_volume
from slicer_tests import scenes

pytestmark = pytest.mark.skipif(not os.environ.get("SLICER"), reason="SLICER does not name the application")

OPEN_PANEL = """
import slicer
slicer.util.loadVolume(scan)
panel = slicer.util.getModuleWidget("LSRCorrection")
panel.enter()
panel.ui.sinogramCheckBox.click()
panel.ui.applyButton.click()
while panel.ui.cancelButton.enabled:
    slicer.app.processEvents()
panel.panel._on_tick()
panel.ui.surfacesButton.click()
print([node.GetName() for node in slicer.util.getNodesByClass("vtkMRMLModelNode")])
"""


def command(*arguments):
    return [os.environ["SLICER"], "--no-splash", *map(str, arguments)]


def batch(staged, *arguments):
    script = staged / "Resources" / "Scripts" / "LSRBatch.py"
    return command("--no-main-window", "--python-script", script, "--", *arguments)


def test_the_scenarios(staged):
    script = Path(__file__).with_name("in_slicer.py")
    subprocess.run(command("--testing", "--additional-module-path", staged, "--python-script", script), check=True)


def test_the_panel_needs_no_main_window(staged, tmp_path):
    write_volume(scenes.sample(), tmp_path / "in.nrrd")
    (tmp_path / "open.py").write_text(f"scan = {str(tmp_path / 'in.nrrd')!r}{OPEN_PANEL}")
    options = "--testing", "--no-main-window", "--additional-module-path", staged
    ended = subprocess.run(command(*options, "--python-script", tmp_path / "open.py"), capture_output=True, text=True)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    assert "implant surface" in ended.stdout


def test_batch_mode_gives_help_and_keeps_its_streams_apart(staged, tmp_path):
    helped = subprocess.run(batch(staged, "help", "metal"), capture_output=True, text=True)
    assert (helped.returncode, "--threshold" in helped.stdout) == (0, True), helped.stderr
    failed = subprocess.run(batch(staged, "metal", "lost.nrrd", tmp_path / "out.nrrd"), capture_output=True, text=True)
    assert (failed.returncode, "lost.nrrd" in failed.stderr, "lost.nrrd" in failed.stdout) == (1, True, False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_batch_job_ends_with_a_terminated_launcher(staged, tmp_path, temporary):
    write_volume(scenes.sample(truncation=True), tmp_path / "in.nrrd")
    slow = batch(
        staged, "truncation", tmp_path / "in.nrrd", tmp_path / "out.nrrd", "--steps", "9999", "--start", "random"
    )
    with subprocess.Popen(slow, env={**os.environ, "TMPDIR": str(temporary)}) as launcher:
        scenes.until(lambda: len(scenes.workers(temporary)) == 2)
        launcher.terminate()
    scenes.until(lambda: not scenes.workers(tmp_path), seconds=30)
    assert not list(tmp_path.glob("*out*"))
