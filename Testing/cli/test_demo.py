import re

from lsr_ct.cli.main import main
from lsr_ct.io.read import read_volume
from PIL import Image


def test_the_demo_corrects_its_sample_and_draws_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "does not fit" not in output
    before, after = map(int, re.search(r"(\d+) HU before, (\d+) HU after", output).groups())
    assert after < before / 3
    sample, corrected = (read_volume(f"lsr-demo/{name}.nrrd").voxels for name in ("sample", "corrected"))
    assert corrected.shape[1] > sample.shape[1]
    assert (corrected > 2500).sum() > 1000, "the screws stay"
    with Image.open("lsr-demo/before-after.png") as picture:
        assert picture.width > 2 * picture.height

    assert main(["demo"]) == 1
    assert "--force" in capsys.readouterr().err
