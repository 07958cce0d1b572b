import pytest
import torch
from lsr_ct import LsrError
from lsr_ct.prior.model_file import load_model
from safetensors.torch import save_file


def test_the_bundled_model_changes_only_on_purpose():
    assert load_model()[1] == "3bec7f1875ee50d5d45a29173ae76d42d3d20b243d3a5761d45412a53928d628"


def test_a_pickle_or_a_foreign_file_is_no_model(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "pickled.pt")
    save_file({"weight": torch.ones(1)}, tmp_path / "foreign.safetensors")
    for name in ("pickled.pt", "foreign.safetensors", "absent"):
        with pytest.raises(LsrError, match="lsr train"):
            load_model(tmp_path / name)
