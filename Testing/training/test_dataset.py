"""What training shows the network."""

import dataclasses

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lsr_ct.errors import LsrError
from lsr_ct.prior.model_file import load_model
from lsr_ct.record import silent
from lsr_ct.simulation.phantom import torso
from lsr_ct.tomo.geometry import Grid
from lsr_ct.training.augmentation import Augmentation
from lsr_ct.training.damage import Damager
from lsr_ct.training.dataset import MIRROR_LAG, Batches, hold_out, is_small, open_store
from lsr_ct.training.objectives import PriorObjective, errors_hu
from lsr_ct.training.optimiser import Process
from lsr_ct.training.recipes import PRESETS
from lsr_ct.training.scans import find_patients
from research_scans import GRID, person, write_patients, write_scan

TINY, CPU = PRESETS["tiny"], torch.device("cpu")
CLEAN = dataclasses.replace(
    TINY, architecture=dataclasses.replace(TINY.architecture, reads_damage=False), augment=False, batch=4
)


def store_of(folder):
    return open_store(folder.with_name("store"), find_patients(folder), "", TINY.canvas, Process(CPU), silent)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return store_of(write_patients(tmp_path_factory.mktemp("examples") / "scans"))


@settings(derandomize=True, max_examples=50)
@given(patients=st.integers(1, 200), share=st.floats(0, 0.99), seed=st.integers(0, 9))
def test_someone_trains_and_if_possible_someone_validates(patients, share, seed):
    held = hold_out(patients, share, seed)
    assert len(set(held)) == len(held) < patients
    assert bool(len(held)) == (share > 0 and patients > 1)


def test_an_epoch_shows_each_training_slice_once_and_none_that_is_held_out(store):
    def indices(examples):
        hu = (1000 * (examples.target - 1)).round().numpy()
        return [next(i for i, known in enumerate(store.hu) if np.array_equal(known, one)) for one in hu]

    ranks = [Batches(store, CLEAN, Process(CPU, rank, rank, 2)) for rank in (0, 1)]
    shown = [index for batches in ranks for step in (0, 1) for index in indices(batches.at(step))]
    held = set(indices(ranks[0].validation()))
    assert len(shown) == len(set(shown)) == 8
    assert len(held) == 4
    assert not set(store.patient_of[shown]) & set(store.patient_of[list(held)])
    examples = ranks[0].at(0)
    assert torch.equal(examples.image, examples.target)


def test_a_batch_mixes_the_damage_and_returns_mirrored(store):
    examples = Batches(store, TINY, Process(CPU)).at(3)
    assert examples.kind.flatten().bincount().tolist() == [1, 5, 5, 1]
    again = Batches(store, TINY, Process(CPU)).at(3 + MIRROR_LAG)
    assert torch.equal(again.raw, examples.raw.flip(-1))


def test_augmentation_moves_the_body_and_keeps_its_tissue():
    torch.manual_seed(0)
    images = torch.from_numpy(person()[:1] / 1000 + 1).float().repeat(16, 1, 1)
    moved = Augmentation.draw(torch.zeros(16, dtype=torch.bool)).apply(images)
    assert (moved - images).abs().mean((1, 2)).min() > 0.02
    assert abs(moved[moved > 0.8].median() - images[images > 0.8].median()) < 0.02
    assert Augmentation.draw(torch.ones(16, dtype=torch.bool)).apply(images).sum() > 1.3 * moved.sum()


@pytest.mark.parametrize("physics", ["curves", "spectrum"])
def test_the_bundled_encoder_understands_the_damage(physics):
    """It was trained on this damage, so a slip in a unit or an input's meaning shows as a poor estimate."""
    torch.manual_seed(0)
    network, kinds = load_model()[0], [1, 1, 2, 2, 2, 2, 2, 3]
    images = torch.from_numpy(torso(Grid.square(256, 2.0), [96]) / 1000 + 1).repeat(8, 1, 1)
    examples = Damager(PRESETS["bundled"].canvas, physics, CPU).damage(images, kinds)
    _, estimates = PriorObjective(network, PRESETS["bundled"]).estimate(network, examples)
    before, after = (errors_hu(x, examples) for x in (examples.raw, estimates))
    for region in ("inside_field", "outside_field", "near_metal", "missing_views"):
        assert after[region] < 0.6 * before[region], region


def test_unfit_slices_and_scans_are_left_out_and_counted(tmp_path):
    hu, folder = person(), tmp_path / "scans"
    hu[0, 45:49, 45:49], hu[1] = 3071, -1000
    write_scan(folder / "a" / "mixed.nii.gz", hu)
    write_scan(folder / "b" / "deep" / "cropped.mha", person()[:, 30:66, 30:66].copy())
    write_scan(folder / "b" / "labels.nrrd", (person() > 0).astype(np.uint8))
    (folder / "b" / "notes.txt").write_text("not a scan")
    store = store_of(folder)
    assert (store.patients, len(store.hu)) == (["a"], 2)
    assert store.notes[0] == "Slices left out: 1 with metal, 1 without a body, 4 cut by the edge of the field."
    assert "labels.nrrd" in store.notes[1]


def test_dicom_gives_the_same_slices_as_a_file(tmp_path):
    folder = tmp_path / "scans"
    write_scan(folder / "file" / "scan.nrrd", person())
    (folder / "dicom" / "study").mkdir(parents=True)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for index, hu in enumerate(person()):
        image = sitk.GetImageFromArray(hu)
        image.SetSpacing(GRID.pixel_mm)
        tags = {"0008|0060": "CT", "0020|000e": "1.2.3", "0008|0018": f"1.2.3.{index}", "0020|000d": "1.2"}
        for tag, value in (tags | {"0020|0032": f"0\\0\\{6 * index}", "0020|0037": "1\\0\\0\\0\\1\\0"}).items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(folder / "dicom" / "study" / f"{9 - index}.dcm"))
        writer.Execute(image)
    store = store_of(folder)
    assert store.patients == ["dicom", "file"]
    assert abs(store.hu[:4] - store.hu[4:]).max() <= 1


def test_a_folder_of_metal_is_refused(tmp_path):
    hu = person()
    hu[:, 45:49, 45:49] = 3071
    write_scan(tmp_path / "scans" / "a" / "scan.nrrd", hu)
    with pytest.raises(LsrError, match="4 with metal"):
        store_of(tmp_path / "scans")


def test_a_head_is_small_and_a_torso_is_not():
    assert is_small(np.where(GRID.distance_mm() < 85, 0, -1000), GRID.pixel_mm[0])
    assert not is_small(person()[0], GRID.pixel_mm[0])
