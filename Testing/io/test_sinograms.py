import json
import math

import pytest
from lsr_ct.errors import LsrError
from lsr_ct.io.sinograms import read_geometry, write_geometry
from lsr_ct.tomo.geometry import Rays, ScanGeometry, even_angles

PLAIN = {"beam": "parallel", "views": 4, "arc_deg": 180, "bin_mm": 1.5, "slice_mm": 3, "mu_water_per_mm": 0.02}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_editors_save_it(tmp_path, encoding):
    text = json.dumps(dict(reversed(PLAIN.items())) | {"views": 4.0}, indent="\t").replace("\n", "\r\n")
    (tmp_path / "g.json").write_bytes(text.encode(encoding))
    assert read_geometry(tmp_path / "g.json", (4, 9)) == ScanGeometry(Rays.parallel(4, 9, 1.5), 3, 0.02)


@pytest.mark.parametrize("angles", [even_angles(4, 220), (0.3, -1.0, 2.0, math.pi)])
def test_round_trip(tmp_path, angles):
    fan = {"bins": 9, "bin_mm": 1, "offset_mm": -0.25, "source_to_centre_mm": 500, "source_to_detector_mm": 900}
    write_geometry(ScanGeometry(Rays(beam="fan-curved", angles=angles, **fan), 2, 0.019), tmp_path / "g.json")
    back = read_geometry(tmp_path / "g.json", (4, 9))
    assert back.rays.angles == pytest.approx(angles)
    assert back == ScanGeometry(Rays(beam="fan-curved", angles=back.rays.angles, **fan), 2, 0.019)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *(({key: None}, f"lacks the key '{key}'") for key in PLAIN),
        ({"source_to_center_mm": 5}, "unknown key 'source_to_center_mm'. Did you mean 'source_to_centre_mm'"),
        ({"beam": "fan-flat"}, "lacks the key 'source_to_centre_mm'"),
        ({"beam": "pencil"}, "Choose one of parallel"),
        ({"source_to_centre_mm": 500}, "for a parallel beam"),
        ({"version": 2, "new": 1}, "newer version"),
        ({"views": 9}, "'views' is 9, but the sinogram has 4"),
        ({"bin_mm": "1,5"}, "'bin_mm' is \"1,5\""),
        ({"bin_mm": True}, "'bin_mm' is true"),
        ({"slice_mm": math.nan}, "'slice_mm' is NaN"),
        ({"slice_mm": 0}, "above zero"),
        ({"arc_deg": 6.283}, "not radians"),
        ({"angles_deg": [0, 10, 20, 30]}, "both"),
        ({"arc_deg": None, "angles_deg": [0, 10]}, "list of 4 angles"),
        ('{"views": 4, "views": 5}', "'views' more than once"),
        ('{"views": 4,\n}', "not valid JSON.*line"),
        ("[]", "no keys"),
    ],
)
def test_the_cause_is_named(tmp_path, change, cause):
    if isinstance(change, dict):
        change = json.dumps({key: value for key, value in (PLAIN | change).items() if value is not None})
    (tmp_path / "g.json").write_text(change)
    with pytest.raises(LsrError, match=cause):
        read_geometry(tmp_path / "g.json", (4, 9))
