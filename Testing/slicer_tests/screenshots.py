"""Retake the tutorial's pictures from the sample, in the application:

Slicer --additional-module-path LSRCorrection --python-script Testing/slicer_tests/screenshots.py -- docs/images
"""

import sys
import time
import traceback
from pathlib import Path

import slicer
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

WINDOW_PIXELS = 1366, 730
DRAWING_SECONDS = 4


def save(user, path):
    deadline = time.monotonic() + DRAWING_SECONDS
    while time.monotonic() < deadline:
        user.look()
    slicer.util.forceRenderAllViews()
    slicer.util.mainWindow().grab().save(str(path))
    picture = Image.open(path).convert("RGB")
    picture.quantize(256, Image.Quantize.MEDIANCUT, kmeans=2, dither=Image.Dither.NONE).save(path, optimize=True)


def main(folder):
    import LSRCorrectionLib  # noqa: F401  (puts the engine on the path)
    from slicer_tests.user import User, layout_node

    slicer.util.mainWindow().showNormal()
    slicer.util.setStatusBarVisible(False)
    user = User()
    layout_node().SetViewArrangement(slicer.vtkMRMLLayoutNode.SlicerLayoutOneUpRedSliceView)
    slicer.app.processEvents()
    slicer.util.mainWindow().resize(*WINDOW_PIXELS)
    user.run("sampleButton")
    save(user, folder / "preview.png")
    user.run()
    save(user, folder / "result.png")
    user.click("differenceCheckBox")
    user.click("surfacesButton")
    save(user, folder / "difference.png")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[-1]))
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    sys.exit(0)  # or Slicer would stay open
