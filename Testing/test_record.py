import json

import pytest
from lsr_ct import LsrError, Record, Settings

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
