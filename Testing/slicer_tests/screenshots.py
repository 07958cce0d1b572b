"""Redraw the tutorial's pictures from the sample: `python Testing/slicer_tests/screenshots.py docs/images`."""

import sys
import tempfile
from pathlib import Path

import slicer
from PIL import Image, ImageDraw, ImageFont, ImageQt

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from slicer_tests.stand_ins import application, core, rendering, staging
from slicer_tests.stand_ins.user import User

BAR, PANEL_WIDTH = 20, 430


def save(user, path, columns, with_panel=True):
    """The layout's views, with the panel beside them."""
    user.look(5)
    user.window.resize(PANEL_WIDTH, 0)
    slicer.app.processEvents()
    user.window.resize(PANEL_WIDTH, user.window.heightForWidth(PANEL_WIDTH))
    panel, names, side = ImageQt.fromqpixmap(user.window.grab()), rendering.shown_views(), application.VIEW_PIXELS
    panel = panel if with_panel else Image.new("RGB", (0, 0))
    rows = -(-len(names) // columns)
    height = max(side, panel.height // rows - BAR)
    sheet = Image.new("RGB", (panel.width + columns * (side + 2), rows * (height + BAR)), "#efefef")
    sheet.paste(panel)
    draw = ImageDraw.Draw(sheet)
    for index, name in enumerate(names):
        left, top = panel.width + index % columns * (side + 2), index // columns * (height + BAR)
        node = rendering.view(name).GetSliceNode()
        node.SetDimensions(side, height, 1)
        node.SetFieldOfView(node.GetFieldOfView()[0], node.GetFieldOfView()[0] * height / side, 1)
        draw.rectangle((left, top, left + side - 1, top + BAR), tuple(round(255 * v) for v in node.GetLayoutColor()))
        draw.text((left + 6, top + 2), node.GetLayoutLabel(), "black", ImageFont.load_default(13))
        sheet.paste(Image.fromarray(rendering.pixels(name)), (left, top + BAR))
    sheet.quantize(256, Image.Quantize.MEDIANCUT, kmeans=2, dither=Image.Dither.NONE).save(path, optimize=True)


def main(folder):
    with tempfile.TemporaryDirectory() as temporary:
        core.add_module_folder(staging.stage(Path(temporary)))
        user = User(core.new_scene(temporary), setattr)
        user.run("sampleButton")
        user.click("sinogramCheckBox")
        user.enter("fovSlider", 380)
        user.control("applyButton").setFocus()
        user.look()
        rendering.view("LSRBefore").GetSliceNode().SetFieldOfView(400, 400, 1)
        save(user, folder / "preview.png", 2)
        user.run()
        save(user, folder / "result.png", 2)
        user.click("sinogramCheckBox")
        user.click("differenceCheckBox")
        user.click("overlaysCheckBox")
        user.look()
        save(user, folder / "difference.png", 3, with_panel=False)
        user.quit()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
