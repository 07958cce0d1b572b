"""What users keep: settings, records and model files."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from lsr_ct import LsrError, Record, Settings
from lsr_ct.device import choose_device
from lsr_ct.prior.model_file import load_model
from safetensors.torch import save_file

RECORD_1 = {
    "version": 1,
    "settings": {"version": 1, "metal": True, "fom_centre_mm": [1.5, -2.0], "slices": [3, 4], "method": "nmar"},
    "engine_version": "0.1.0",
    "model_sha256": None,
    "device": "cpu",
    "seconds": 1.5,
    "found": {"threshold_hu": 2800.0},
    "slices": [{"index": 3, "task": "metal", "method": "nmar", "misfit_hu": None, "steps": 0}],
    "notes": ["A note."],
}


def test_a_record_of_version_1_opens_whole():
    record = Record.from_json(json.dumps(RECORD_1))
    assert record.settings == Settings(metal=True, fom_centre_mm=(1.5, -2.0), slices=(3, 4), method="nmar")
    assert record.summary() == "Corrected 1 slice on cpu in 1.5 s. A note."
    assert Record.from_json(record.to_json()) == record


def test_newer_formats_are_refused():
    with pytest.raises(LsrError, match="newer"):
        Record.from_json(json.dumps(RECORD_1 | {"version": 3}))
    with pytest.raises(LsrError, match="newer"):
        Settings.from_dict({"version": 2})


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


def test_the_bundled_model_changes_only_on_purpose():
    assert load_model()[1] == "3bec7f1875ee50d5d45a29173ae76d42d3d20b243d3a5761d45412a53928d628"


def test_a_pickle_or_a_foreign_file_is_no_model(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "pickled.pt")
    save_file({"weight": torch.ones(1)}, tmp_path / "foreign.safetensors")
    for name in ("pickled.pt", "foreign.safetensors", "absent"):
        with pytest.raises(LsrError, match="lsr train"):
            load_model(tmp_path / name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_without_cuda_auto_is_the_cpu_and_cuda_is_an_error():
    assert choose_device("auto").type == "cpu"
    with pytest.raises(LsrError, match="CUDA does not work"):
        choose_device("cuda")


def test_a_scan_without_metal_does_not_wait_for_torch():
    code = (
        "import sys, lsr_ct; from lsr_ct.simulation.phantom import torso;"
        "lsr_ct.correct_metal(torso(lsr_ct.Grid.square(96, 4.0), [100]), spacing_mm=(4, 4, 3));"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Settings)])
@pytest.mark.parametrize("value", [b"3", {}, [1, 2, 3], ["1", "2"], 1j, float("inf")])
def test_a_setting_of_the_wrong_type_is_refused_by_name(name, value):
    with pytest.raises(LsrError, match=name):
        Settings(**{name: value})


def test_settings_take_numpy_numbers_and_paths_and_store_them(tmp_path):
    settings = Settings(fov_mm=np.float32(400), slices=np.array([1, 2]), size=512.0, model=tmp_path)
    assert Settings.from_dict(json.loads(json.dumps(settings.to_dict()))) == settings
    assert Settings().fov_mm is None and Settings.from_dict({"version": 1, "fov_mm": 500.0}).fov_mm == 500
