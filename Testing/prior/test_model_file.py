import dataclasses
import json

import pytest
import torch
from lsr_ct import LsrError
from lsr_ct.prior.model_file import load_model, save_model
from lsr_ct.prior.network import Network
from lsr_ct.training.recipes import PRESETS
from safetensors import safe_open
from safetensors.torch import load_file, save_file

TINY = PRESETS["tiny"].architecture


def test_the_bundled_model_changes_only_on_purpose():
    assert load_model()[1] == "3bec7f1875ee50d5d45a29173ae76d42d3d20b243d3a5761d45412a53928d628"


def test_a_pickle_or_a_foreign_file_is_no_model(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "pickled.pt")
    save_file({"weight": torch.ones(1)}, tmp_path / "foreign.safetensors")
    for name in ("pickled.pt", "foreign.safetensors", "absent"):
        with pytest.raises(LsrError, match="lsr train"):
            load_model(tmp_path / name)


def test_a_model_file_gives_its_network_back(tmp_path):
    network = Network(dataclasses.replace(TINY, latent_channels=(4,), norm_groups=4, reads_damage=False))
    save_model(network, tmp_path / "m.safetensors")
    loaded, _ = load_model(tmp_path / "m.safetensors")
    assert loaded.architecture == network.architecture
    assert all(torch.equal(a.half().float(), b) for a, b in zip(network.parameters(), loaded.parameters(), strict=True))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": "2"}, "newer release"),
        ({"format": "other"}, "not an LSR model"),
        ({"architecture": "{}"}, "do not match"),
        ({"architecture": "[]"}, "do not match"),
        ({"architecture": json.dumps(dataclasses.asdict(TINY) | {"size": 67})}, "do not match"),
        ({"architecture": json.dumps(dataclasses.asdict(TINY) | {"pixel_mm": 0})}, "do not match"),
    ],
)
def test_a_mismatched_file_is_named(tmp_path, change, cause):
    good, bad = tmp_path / "good.safetensors", tmp_path / "bad.safetensors"
    save_model(Network(TINY), good)
    with safe_open(good, "pt") as file:
        save_file(load_file(good), bad, file.metadata() | change)
    with pytest.raises(LsrError, match=cause):
        load_model(bad)


def test_weights_beyond_half_precision_replace_no_file(tmp_path):
    network, path = Network(TINY), tmp_path / "m.safetensors"
    save_model(network, path)
    before = path.read_bytes()
    network.decoder.constant.data.fill_(1e6)
    with pytest.raises(LsrError, match="too large"):
        save_model(network, path)
    assert path.read_bytes() == before
