"""Time the previews, and the logic against the `lsr` command: `python Testing/slicer_tests/timing.py [REPEATS]`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import slicer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lsr_ct.io.write import write_volume
from lsr_ct.simulation.sample import make_sample
from lsr_ct.volume.volume import Volume
from slicer_tests import scenes
from slicer_tests.stand_ins import core, rendering, staging
from slicer_tests.stand_ins.user import User


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def time_previews(user, volume):
    def step(name, action):
        print(f"{name:<28}{seconds(lambda: (action(), user.look(1))):.3f} s", end="")
        print(f"   longest later tick {max(seconds(lambda: user.look(1)) for _ in range(40)):.3f} s")

    print("previews of", volume.voxels.shape)
    scenes.add(volume)
    step("select the volume", lambda: None)
    step("show the sinogram", lambda: user.click("sinogramCheckBox"))
    view = rendering.view("LSRBefore")
    step("scroll", lambda: view.SetSliceOffset(view.GetSliceOffset() + volume.spacing[2]))
    step("move the threshold", lambda: user.enter("thresholdSlider", 2000))
    step("lower it into bone", lambda: user.enter("thresholdSlider", 500))
    step("tick truncation", lambda: user.click("truncationCheckBox"))
    step("move the radius", lambda: user.enter("radiusSlider", 150))
    step("nothing", lambda: None)
    step("press Apply", lambda: user.click("applyButton"))
    step("press Cancel", lambda: user.click("cancelButton"))
    slicer.mrmlScene.Clear()


def time_logic(logic, volume, folder, repeats):
    node = scenes.add(volume)
    write_volume(volume, folder / "in.nrrd")
    command = [sys.executable, "-m", "lsr_ct", "metal", folder / "in.nrrd", folder / "out.nrrd", "--force"]
    routes = lambda: subprocess.run(command, check=True, capture_output=True), lambda: logic.correctMetal(node)
    by_command, by_logic = np.median([[seconds(route) for route in routes] for _ in range(repeats)], axis=0)
    print(
        f"{volume.voxels.shape}: command {by_command:.2f} s, logic {by_logic:.2f} s, {by_logic / by_command - 1:+.0%}"
    )
    slicer.mrmlScene.Clear()


def main(repeats):
    sample = make_sample(size=512, truncation=False)
    long_scan = Volume(sample.voxels[[0] * 195 + [1, 2, 3] * 3 + [4] * 196], sample.affine)
    with tempfile.TemporaryDirectory() as temporary:
        core.add_module_folder(staging.stage(Path(temporary) / "build"))
        user = User(core.new_scene(temporary), setattr)
        time_previews(user, long_scan)
        user.quit()
        for volume in (Volume(sample.voxels[1:4], sample.affine), long_scan) * bool(repeats):
            time_logic(user.widget.logic, volume, Path(temporary), repeats)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
