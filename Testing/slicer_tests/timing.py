"""Measure for how long each step keeps Slicer's own thread busy, on 1,000 slices of 512 x 512. In the application:

Slicer --additional-module-path LSRCorrection --python-script Testing/slicer_tests/timing.py
"""

import sys
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


def main():
    import LSRCorrectionLib  # noqa: F401  (puts the engine on the path)
    from lsr_ct.simulation.sample import make_sample
    from lsr_ct.volume.volume import Volume
    from slicer_tests import scenes
    from slicer_tests.user import User, scroll

    def step(name, action):
        """The processor time of the action and of the panel's next tick, without drawing."""
        panel._timer.stop()
        start = time.thread_time()
        action()
        panel._on_tick()
        print(f"{name:<28}{time.thread_time() - start:.2f} s")
        for _ in range(20):
            panel._on_tick()

    sample, user = make_sample(size=512, truncation=False), User()
    panel, ui = user.widget.panel, user.ui
    scenes.add(Volume(sample.voxels[[0] * 470 + [1, 2, 3] * 20 + [4] * 470], sample.affine))
    step("examine the scan", lambda: None)
    step("scroll", lambda: scroll("Red", 500))
    step("move the threshold", lambda: ui.thresholdEdit.setText("2000"))
    step("lower it into bone", lambda: ui.thresholdEdit.setText("500"))
    step("return to automatic", lambda: ui.thresholdEdit.setText(""))
    step("move the radius", lambda: ui.radiusEdit.setText("200"))
    step("choose one slice", ui.currentSliceCheckBox.click)
    step("press Apply", ui.applyButton.click)
    panel._timer.stop()
    panel._runner.run.job.wait()
    step("take in the result", lambda: None)
    step("make the surfaces", ui.surfacesButton.click)
    step("nothing", lambda: None)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    sys.exit(0)  # or Slicer would stay open
