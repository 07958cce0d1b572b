import dataclasses
import json

import numpy as np
import pytest
from lsr_ct import LsrError, Settings


@pytest.mark.parametrize(
    "wrong",
    [
        {"method": "magic"},
        {"fov_mm": 0},
        {"threshold_hu": float("nan")},
        {"steps": -1},
        {"size": 2},
        {"size": 512.5},
        {"inside": "yes"},
        {"metal": "false"},
        {"fov_mm": "500"},
        {"version": "1"},
        {"slices": (3, 2)},
        {"air": 0},
        {"colour": 1},
    ],
)
def test_wrong_settings_are_refused(wrong):
    with pytest.raises(LsrError):
        Settings.from_dict(wrong)


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Settings)])
@pytest.mark.parametrize("value", [b"3", {}, [1, 2, 3], ["1", "2"], 1j, float("inf")])
def test_a_setting_of_the_wrong_type_is_refused_by_name(name, value):
    with pytest.raises(LsrError, match=name):
        Settings(**{name: value})


def test_settings_take_numpy_numbers_and_paths_and_store_them(tmp_path):
    settings = Settings(fov_mm=np.float32(400), slices=np.array([1, 2]), size=512.0, model=tmp_path)
    assert Settings.from_dict(json.loads(json.dumps(settings.to_dict()))) == settings
    assert Settings().fov_mm is None and Settings.from_dict({"version": 1, "fov_mm": 500.0}).fov_mm == 500
