import csv
import dataclasses
import json
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from lsr_ct.cli.main import main
from lsr_ct.errors import LsrError
from lsr_ct.pipelines.volume import correct
from lsr_ct.prior.model_file import load_model
from lsr_ct.prior.skin import SkinNetwork
from lsr_ct.settings import Settings
from lsr_ct.simulation.sample import make_sample
from lsr_ct.training import skin
from lsr_ct.training.checkpoint import check_checkpoint
from lsr_ct.training.dataset import SliceStore, build_store
from lsr_ct.training.optimiser import Process
from lsr_ct.training.recipes import PRESETS
from lsr_ct.training.scans import find_patients
from lsr_ct.training.trainer import TrainingJob, train
from lsr_ct.truncation.sinogram_unet import load_unet
from research_scans import person, write_patients, write_scan
from safetensors import safe_open
from safetensors.torch import load_file, save_file

TINY, ALONE = PRESETS["tiny"], Process(torch.device("cpu"))
VAE = dataclasses.replace(
    PRESETS["paper"],
    architecture=dataclasses.replace(TINY.architecture, latent_channels=(8,), norm_groups=4, reads_damage=False),
    steps=12,
    batch=4,
)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("scans"))


def command(scans, model, *options):
    return ["train", str(scans), str(model), "--preset", "tiny", "--device", "cpu", *map(str, options)]


@pytest.fixture(scope="module")
def trained(scans, tmp_path_factory):
    model = tmp_path_factory.mktemp("trained") / "m.safetensors"
    assert main(command(scans, model, "--steps", 40, "--batch", 6)) == 0
    return model


def curves(model):
    with (model.parent / "m-training" / "curves.csv").open() as file:
        return [{key: float(value or "nan") for key, value in row.items()} for row in csv.DictReader(file)]


def same_weights(first, second, tolerance=0.0):
    first, second = load_file(first), load_file(second)
    return max((first[name].float() - second[name].float()).abs().max() for name in first) <= tolerance


def test_the_error_falls_and_the_run_leaves_its_account(trained):
    first, middle, last = curves(trained)
    assert last["step"] == 40
    assert last["loss"] < middle["loss"]
    assert last["all"] < 0.7 * first["all"]
    left = {path.name for path in (trained.parent / "m-training").iterdir()}
    assert left == {"checkpoint.safetensors", "curves.csv", "curves.png", "samples.png", "held-out.txt"}
    with safe_open(trained, "pt") as file:
        assert json.loads(file.metadata()["training"])["steps"] == 40
        assert "patient" not in json.dumps(file.metadata())


def test_a_killed_run_resumes_to_the_same_weights(scans, trained, tmp_path, capsys):
    model, checkpoint = tmp_path / "m.safetensors", tmp_path / "m-training" / "checkpoint.safetensors"
    arguments = command(scans, model, "--steps", 40, "--batch", 6)
    with subprocess.Popen([sys.executable, "-m", "lsr_ct", *arguments, "--checkpoint-every", "0"]) as child:
        while child.poll() is None and not checkpoint.exists():
            time.sleep(0.01)
        child.kill()
    assert not model.exists()
    assert main(arguments) == 0
    assert "Resuming at step" in capsys.readouterr().out
    assert same_weights(model, trained, 2e-3)  # another number of threads rounds differently
    assert not list(tmp_path.rglob(".*")), "the kill's partial files are cleared away"


def test_a_run_stopped_among_its_mirrored_batches_resumes_exactly(scans, tmp_path):
    def stop(done, total):
        if done == 18:
            raise KeyboardInterrupt

    recipe = dataclasses.replace(TINY, steps=20, batch=2)
    whole, broken = (TrainingJob(scans=scans, model=tmp_path / name, recipe=recipe) for name in "ab")
    train(whole, ALONE)
    with pytest.raises(KeyboardInterrupt):
        train(dataclasses.replace(broken, checkpoint_seconds=0), ALONE, bar=lambda _: nullcontext(stop))
    assert check_checkpoint(broken.folder / "checkpoint.safetensors", {})[0] == 18
    train(broken, ALONE)
    assert same_weights(whole.model, broken.model)


TWO_PROCESSES = """
import sys, torch
from lsr_ct.cli.main import main
from lsr_ct.training.optimiser import Optimiser

step = Optimiser.step

def watched(self, examples, *others):
    loss = step(self, examples, *others)
    torch.save((examples.target, self.state(), loss), f"rank{self._process.rank}.pt")
    return loss

Optimiser.step = watched
sys.exit(main(sys.argv[1:]))
"""


def test_two_processes_resume_share_the_batch_and_stay_in_step(scans, tmp_path):
    model = tmp_path / "m.safetensors"
    assert main(command(scans, model, "--steps", 2, "--batch", 5)) == 0
    (tmp_path / "watched.py").write_text(TWO_PROCESSES)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "watched.py"]
    arguments = command(scans, model, "--steps", 8, "--batch", 5, "--force")
    done = subprocess.run([*launch, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Resuming at step 2 of 8, in 2 processes") == 1
    (images, state, loss), (others, other_state, other_loss) = (torch.load(tmp_path / f"rank{n}.pt") for n in (0, 1))
    assert (len(images), len(others), loss) == (3, 2, other_loss)
    assert not any(torch.equal(image, other) for image in images for other in others)
    assert all(torch.equal(state[name], other_state[name]) for name in state)
    assert curves(model)[-1]["all"] < curves(model)[1]["all"]


def test_fine_tuning_starts_where_the_model_ended(scans, trained, tmp_path):
    model = tmp_path / "m.safetensors"
    assert main(["train", str(scans), str(model), "--from", str(trained), "--steps", "3"]) == 0
    assert curves(model)[0]["all"] == pytest.approx(curves(trained)[-1]["all"], rel=0.01)
    assert same_weights(model, trained, 0.02)
    assert not same_weights(model, trained)


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("kind", ["tiny", "vae"])
def test_a_trained_model_works_in_the_engine(scans, trained, tmp_path, kind, recipe):
    model = trained
    if kind == "vae":
        model = tmp_path / "m.safetensors"
        train(TrainingJob(scans=scans, model=model, recipe=VAE), ALONE)
        assert curves(model)[-1]["clean"] < curves(model)[0]["clean"]
    sample = make_sample(1, 96)
    tasks = {"metal"} if recipe == "paper" else {"metal", "truncation"}  # a truncated volume has no rays for the paper
    settings = Settings(**dict.fromkeys(tasks, True), inside="correct", model=str(model), recipe=recipe, steps=2)
    result = correct(sample, settings)
    assert result.record.model_sha256 == load_model(model)[1]
    assert {entry.task for entry in result.record.slices} == tasks
    assert np.isfinite(result.volume.voxels).all()


@pytest.mark.parametrize("rate", [0.3, 1e6])
def test_a_diverging_run_keeps_the_good_model(scans, trained, tmp_path, capsys, rate):
    model = tmp_path / "m.safetensors"
    model.write_bytes(trained.read_bytes())
    assert main(command(scans, model, "--from", trained, "--steps", 14, "--batch", 2, "--rate", rate, "--force")) == 1
    assert "diverged" in capsys.readouterr().err
    assert model.read_bytes() == trained.read_bytes()


def test_wrong_input_is_named_and_costs_no_model(scans, trained, tmp_path, capsys):
    before, new = trained.read_bytes(), tmp_path / "new.safetensors"
    (tmp_path / "empty").mkdir()
    (tmp_path / "junk.safetensors").write_text("no weights")
    loose = write_scan(tmp_path / "loose" / "scan.nrrd", person()).parent
    for arguments, cause in (
        (command(tmp_path / "nowhere", new), "not a folder"),
        (command(tmp_path / "empty", new), "no scan"),
        (command(loose, new), "sub-folder"),
        (command(scans, tmp_path / "model.pt"), ".safetensors"),
        (command(scans, new, "--steps", 0), "above zero"),
        (command(scans, new, "--held-out", 10), "share"),
        (command(scans, new, "--from", tmp_path / "junk.safetensors"), "Cannot read the model"),
        (command(scans, new, "--from", "bundled"), "architecture"),
        (command(scans, trained), "--force"),
        (command(scans, trained, "--from", trained, "--force"), "input"),
        (command(scans, trained, "--batch", 7, "--force"), "differs in: batch"),
        (command(write_patients(tmp_path / "two", 2), trained, "--batch", 6, "--force"), "differs in: scans"),
        (command(scans, trained, "--batch", 6, "--steps", 5, "--force"), "past 5"),
    ):
        assert main(arguments) == 1
        assert cause in capsys.readouterr().err
    assert trained.read_bytes() == before
    assert not new.exists()


def test_a_newer_or_damaged_checkpoint_is_refused_until_a_restart(scans, tmp_path):
    run = TrainingJob(scans=scans, model=tmp_path / "m.safetensors", recipe=dataclasses.replace(TINY, steps=1, batch=2))
    run.folder.mkdir()
    save_file({"step": torch.zeros(1)}, run.folder / "checkpoint.safetensors", {"lsr": json.dumps({"version": 2})})
    with pytest.raises(LsrError, match="newer release"):
        train(run, ALONE)
    (run.folder / "checkpoint.safetensors").write_bytes(b"cut short")
    with pytest.raises(LsrError, match="damaged"):
        train(run, ALONE)
    train(dataclasses.replace(run, restart=True), ALONE)
    assert run.model.exists()


def test_a_checkpoint_of_version_1_resumes(tmp_path, capsys):
    """Release 0.1.0 wrote it at step 5 of this run."""
    widths = {"latent_channels": (2, 2), "decoder_widths": (4, 4, 4), "encoder_widths": (4, 4, 4)}
    recipe = dataclasses.replace(TINY, architecture=dataclasses.replace(TINY.architecture, **widths), steps=6, batch=2)
    run = TrainingJob(scans=write_patients(tmp_path / "scans", 2), model=tmp_path / "m.safetensors", recipe=recipe)
    run.folder.mkdir()
    stored = Path(__file__).parents[1] / "version_1" / "checkpoint.safetensors"
    shutil.copy(stored, run.folder / "checkpoint.safetensors")
    old = load_file(stored)
    train(run, ALONE)
    assert "Resuming at step 5 of 6" in capsys.readouterr().out
    new = load_file(run.folder / "checkpoint.safetensors")
    assert new.keys() == old.keys()
    for name in (name.removeprefix("weight.") for name in new if name.startswith("weight.")):
        assert new[f"step.{name}"] == 6
        assert (new[f"exp_avg_sq.{name}"] >= 0.989 * old[f"exp_avg_sq.{name}"]).all()
        torch.testing.assert_close(
            new[f"weight.{name}"], old[f"weight.{name}"], atol=3 * recipe.rate_at(5, 6), rtol=0.01
        )
        torch.testing.assert_close(new[f"average.{name}"], old[f"average.{name}"].lerp(new[f"weight.{name}"], 9 / 15))


def test_a_paper_run_of_version_1_goes_on_with_its_own_blocks(scans, tmp_path):
    """Release 0.1.0 had no `widen_in_blocks`, which the `paper` preset now sets."""
    narrow = dataclasses.replace(VAE, steps=1)
    job = TrainingJob(scans=scans, model=tmp_path / "m.safetensors", recipe=narrow)
    train(job, ALONE)
    checkpoint = job.folder / "checkpoint.safetensors"
    with safe_open(checkpoint, "pt") as file:
        stored = json.loads(file.metadata()["lsr"])
    del stored["run"]["architecture"]["widen_in_blocks"]
    save_file({name: t.clone() for name, t in load_file(checkpoint).items()}, checkpoint, {"lsr": json.dumps(stored)})
    widening = dataclasses.replace(
        VAE, steps=2, architecture=dataclasses.replace(VAE.architecture, widen_in_blocks=True)
    )
    train(dataclasses.replace(job, recipe=widening), ALONE)
    assert [row["step"] for row in curves(job.model)] == [0, 1, 2]
    assert load_model(job.model)[0].architecture == VAE.architecture


def test_the_sinogram_unet_learns_and_resumes(scans, tmp_path, capsys):
    model = tmp_path / "m.safetensors"
    arguments = ["train", str(scans), str(model), "--preset", "sinogram-unet", "--batch", "2", "--force", "--steps"]
    assert main([*arguments, "2"]) == main([*arguments, "60"]) == 0
    assert "Resuming at step 2 of 60" in capsys.readouterr().out
    assert curves(model)[-1]["outside_field"] < 0.95 * curves(model)[0]["outside_field"]
    assert load_unet(model)[0].architecture == PRESETS["sinogram-unet"].architecture
    with pytest.raises(LsrError, match="not an LSR model"):
        load_model(model)


def test_the_skin_network_learns_from_a_folder(scans, tmp_path):
    path = tmp_path / "skin.safetensors"
    assert main(["train", str(scans), str(path), "--preset", "skin", "--steps", "12"]) == 0
    trained = SkinNetwork()
    trained.load_state_dict(load_file(path))
    build_store(tmp_path, find_patients(scans), skin.CANVAS, lambda done, total: None)
    cuts = skin.Cutter(SliceStore(tmp_path), 2.0).cut(torch.arange(32) % 12)
    assert skin.loss(trained, cuts) < skin.loss(SkinNetwork(), cuts)
