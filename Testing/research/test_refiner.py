import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lsr_ct.cli.main import main
from lsr_ct.metal.refiner import Estimates, Refiner, load_refiner
from lsr_ct.simulation.artifacts import TISSUE_GRID, ArtifactScanner, Protocol
from lsr_ct.simulation.exposure import Exposure
from lsr_ct.simulation.hardware import USUAL_IMPLANTS, Part, Surgeon, rod
from lsr_ct.simulation.implants import chords, metal_share
from lsr_ct.simulation.phantom import torso
from lsr_ct.tomo.geometry import Grid
from lsr_ct.training.refiner.losses import Batch, losses
from lsr_ct.training.refiner.trainer import RefinerRecipe, make_examples, train_refiner
from research_scans import write_scan
from safetensors.torch import load_file

GRID, CPU = Grid.square(192, 2.0), torch.device("cpu")
HU = torso(GRID, [100], noise_hu=8)
RECIPE = RefinerRecipe(examples=3, steps=6, batch=3)


@given(st.floats(-30, 30), st.floats(-30, 30), st.floats(1, 12), st.booleans())
def test_the_chords_of_every_view_add_up_to_the_area(right, down, width, clockwise):
    outline = rod([0.5 + 40j, complex(right, down)], width)
    area = abs((outline.conj() * np.roll(outline, -1)).imag.sum()) / 2
    angles = torch.linspace(0, np.pi, 7, dtype=torch.float64)
    lengths = chords([Part(outline[:: 1 - 2 * clockwise], "steel", 0.5)], angles, 2400, 0.05)
    assert (0.05 * lengths.sum(1)).tolist() == pytest.approx([area / 2] * 7, rel=0.05)


def test_an_implant_is_reconstructed_where_it_is_drawn():
    grid, parts = Grid.square(96, 1.0), [Part(rod([10 - 20j, 25 - 12j], 6), "aluminium")]
    air, protocol = torch.zeros(1, *TISSUE_GRID.shape), Protocol(exposure=Exposure())
    image = ArtifactScanner(grid, 150).artifacts(air, parts, protocol, np.random.default_rng(0))[0]
    share = metal_share(parts, grid)
    assert 2.8 < image[share == 1].median() < 4.2
    assert torch.corrcoef(torch.stack([image.flatten(), share.flatten()]))[0, 1] > 0.98


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_every_kind_of_implant_lands_at_the_patient(seed):
    surgeon = Surgeon(HU[0], 2.0, np.random.default_rng(seed))
    for kind in {kind: None for chances in USUAL_IMPLANTS.values() for kind in chances}:
        corners = np.concatenate([part.outline for part in kind(surgeon)])
        assert abs(corners).max() < 280


@given(st.integers(1, 40), st.integers(1, 40))
def test_an_untrained_refiner_changes_nothing_at_any_size(rows, columns):
    estimates = Estimates(*torch.rand(8, 1, rows, columns))
    image, _ = Refiner((8, 8, 8))(estimates, torch.ones(1))
    assert torch.equal(image, estimates.inpainted + estimates.recovered)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refiner")
    write_scan(folder / "scans" / "abdomen" / "patient" / "scan.nrrd", np.rint(HU).astype(np.int16), 2.0)
    options = ["--preset", "refiner", "--examples", "3", "--steps", "6", "--batch", "3", "--device", "cpu"]
    assert not main(["train", str(folder / "scans"), str(folder / "whole.safetensors"), *options])
    return folder


def test_training_lowers_the_error_on_its_examples(trained):
    examples = make_examples(trained / "scans", next(trained.glob("whole-training/examples-*")), RECIPE)
    batch = Batch.draw(examples, 8, np.random.default_rng(0))
    before, after = (losses(net, batch) for net in (Refiner(), load_refiner(trained / "whole.safetensors", CPU)[0]))
    assert after["error"] < before["error"]


def test_a_stopped_run_resumes_to_the_same_weights(trained):
    examples = next(trained.glob("whole-training/examples-*"))
    shutil.copytree(examples, trained / "parts-training" / examples.name, ignore=shutil.ignore_patterns("00002.*"))
    said = []

    def stop(done, total):
        if (done, total) == (4, RECIPE.steps) and not said:
            raise KeyboardInterrupt

    def train():
        output = trained / "parts.safetensors"
        train_refiner(
            trained / "scans", output, RECIPE, CPU, said.append, lambda _: nullcontext(stop), checkpoint_seconds=0
        )

    with pytest.raises(KeyboardInterrupt):
        train()
    train()
    assert said[0] == "Resuming at step 4."
    whole, parts = (load_file(trained / f"{name}.safetensors") for name in ("whole", "parts"))
    assert all(torch.equal(whole[name], parts[name]) for name in whole)
