import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from lsr_ct.cli.main import main
from lsr_ct.metal.refiner import Refiner, load_refiner
from lsr_ct.prior.model_file import load_model
from lsr_ct.simulation.phantom import torso
from lsr_ct.tomo.geometry import Grid
from lsr_ct.training.refiner.adaptation import Adaptation, CanvasExample
from lsr_ct.training.refiner.examples import Example
from lsr_ct.training.refiner.losses import Batch, losses
from lsr_ct.training.refiner.trainer import RefinerRecipe, RefinerTraining
from research_scans import write_scan
from safetensors.torch import load_file

CPU = torch.device("cpu")
RECIPE = RefinerRecipe(examples=2, steps=10, batch=3)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refiner")
    hu = np.rint(torso(Grid.square(192, 2.0), [100], noise_hu=8)).astype(np.int16)
    write_scan(folder / "scans" / "abdomen" / "patient" / "scan.nrrd", hu, 2.0)
    options = ["--preset", "refiner", "--examples", "2", "--steps", "10", "--batch", "3", "--device", "cpu"]
    assert not main(["train", str(folder / "scans"), str(folder / "whole.safetensors"), *options])
    return folder


def test_training_lowers_the_refiners_error_on_its_examples(trained):
    examples = [Example(**load_file(file)) for file in sorted(trained.glob("whole-training/examples-refiner-*/*"))]
    batch = Batch.draw(examples, 8, np.random.default_rng(0))
    before, after = (losses(net, batch) for net in (Refiner(), load_refiner(trained / "whole.safetensors", CPU)[0]))
    assert after["error"] < before["error"]


@torch.no_grad()
def test_the_adapter_lowers_the_priors_error_on_its_examples(trained):
    examples = [CanvasExample(**load_file(file)) for file in sorted(trained.glob("whole-training/examples-prior-*/*"))]
    network, sha256 = load_model()
    adapter = load_refiner(trained / "whole.safetensors", CPU)[0].adapter
    before = Adaptation(network, examples, CPU).losses(np.random.default_rng([RECIPE.seed, 1, 0]))
    adapter.merge_into(network)
    after = Adaptation(network, examples, CPU).losses(np.random.default_rng([RECIPE.seed, 1, 0]))
    assert adapter.model_sha256 == sha256 and after["fill"] < before["fill"]


def test_a_stopped_run_resumes_to_the_same_weights(trained):
    lost = shutil.ignore_patterns("*checkpoint*", "00017.*")
    shutil.copytree(trained / "whole-training", trained / "parts-training", ignore=lost)
    stops = {"prior": 1, "refiner": 4}
    said = []

    def bar(name):
        def progress(done, total):
            if stops.get(name) == done:
                del stops[name]
                raise KeyboardInterrupt

        return nullcontext(progress)

    output = trained / "parts.safetensors"
    training = RefinerTraining(trained / "scans", output, RECIPE, CPU, said.append, bar, checkpoint_seconds=0)
    while stops:
        with pytest.raises(KeyboardInterrupt):
            training.run()
    training.run()
    assert {"Resuming the prior at step 1.", "Resuming the refiner at step 4."} < set(said)
    whole, parts = (load_file(trained / f"{name}.safetensors") for name in ("whole", "parts"))
    assert all(torch.equal(whole[name], parts[name]) for name in whole)


def test_a_restart_with_another_adapter_makes_the_refiners_examples_anew(trained):
    shutil.copytree(trained / "whole-training", trained / "other-training")
    options = ["--preset", "refiner", "--examples", "2", "--steps", "5", "--batch", "3", "--device", "cpu", "--restart"]
    assert not main(["train", str(trained / "scans"), str(trained / "other.safetensors"), *options])
    first, second = (load_file(file)["planes"] for file in trained.glob("other-training/examples-refiner-*/00016.*"))
    assert not torch.equal(first, second)
