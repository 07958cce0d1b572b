"""Generated anatomy stays marked, in every format and through later runs."""

import dataclasses
import itertools
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from file_samples import body, outside_field, slices_of, write_slices
from lsr_ct import LsrError, Rays, Record, Result, ScanGeometry, Settings, Volume, correct_sinogram, read, write
from lsr_ct.cli.main import main
from lsr_ct.io.provenance import GENERATED
from lsr_ct.io.write import write_volume
from lsr_ct.record import SliceRecord
from lsr_ct.volume.volume import COPIED

SHARES = np.broadcast_to(100 * outside_field(), (4, 48, 48)).astype(np.uint8)
SHARES[0, :3, :5], SHARES[2, 20, 21] = COPIED, 17
FILES = ["a.nrrd", "a.nii", "a.nii.gz", "a.mha"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_slices(slices_of(body()), tmp_path / "in")


def extend(path):
    scan = read("in")
    record = Record(settings=Settings(truncation=True))
    write(Result(volume=scan, generated=Volume(SHARES, scan.affine), record=record), path, source=scan)


@pytest.mark.parametrize(("first", "second"), [*itertools.pairwise([*FILES, FILES[0]]), ("a", "b"), ("a", "a.mha")])
def test_a_later_run_keeps_the_map_and_the_sentence(first, second):
    extend(first)
    assert main(["metal", first, f"later/{second}", "--generated", "map.nrrd"]) == 0
    later = read(f"later/{second}")
    assert later.extended
    np.testing.assert_array_equal(later.generated, SHARES)
    np.testing.assert_array_equal(read("map.nrrd").voxels, SHARES)


@pytest.mark.parametrize("name", FILES)
def test_other_programs_see_a_plain_volume_with_the_sentence(name):
    extend(name)
    image = sitk.ReadImage(name)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), body())
    assert GENERATED in image.GetMetaData("ITK_FileNotes")
    sitk.WriteImage(image, "converted.mha")
    assert main(["metal", "converted.mha", "later.nrrd"]) == 0 and read("later.nrrd").extended


@pytest.mark.parametrize("name", [*FILES, "a"])
def test_a_scan_that_was_never_extended_is_not_called_so(name):
    assert main(["metal", "in", name]) == 0
    assert not read(name).extended and read(name).generated is None


def test_removing_cupping_alone_is_not_called_generating():
    scan = read("in")
    record = Record(settings=Settings(truncation=True), slices=[SliceRecord(index=1, task="truncation", method="lsr")])
    nothing = Volume(np.zeros_like(SHARES), scan.affine)
    write(Result(volume=dataclasses.replace(scan, generated=nothing.voxels), generated=nothing, record=record), "a.mha")
    assert not read("a.mha").extended


def test_a_completed_sinogram_is_called_so():
    offsets = (np.arange(32) - 15.5) * 6
    cut = np.tile(0.04 * np.sqrt(130**2 - offsets**2), (1, 90, 1)).astype("f4")
    settings = Settings(truncation=True, method="water-cylinder", fov_mm=320)
    write(correct_sinogram(cut, ScanGeometry(Rays.parallel(90, 32, 6.0), 2.0, 0.02), settings, size=40), "a.mha")
    assert read("a.mha").extended


def test_the_map_follows_a_volume_that_another_program_has_changed():
    extend("a.nii")
    image = nibabel.load("a.nii")
    image.slicer[::-1, 2:, :3].to_filename("flipped.nii")
    np.testing.assert_array_equal(read("flipped.nii").generated, SHARES[:3, 2:, ::-1])
    moved = image.affine + np.outer([50, 0, 0, 0], [0, 0, 0, 1])
    nibabel.Nifti1Image(image.dataobj, moved, image.header).to_filename("moved.nii")
    np.testing.assert_array_equal(read("moved.nii").generated, SHARES)


def test_the_map_repeats_with_uneven_slices():
    shifts = np.outer([0, -2, -4, 0], (0, 0, 1))
    write_volume(Volume(SHARES, np.diag([1, 1, 3, 1]), shifts, generated=SHARES), "a.mha", compress=True)
    even = read("a.mha")
    assert len(even.voxels) == 10
    np.testing.assert_array_equal(even.generated, even.voxels)


def test_a_damaged_map_is_refused():
    extend("a.mha")
    Path("a.mha").write_bytes(Path("a.mha").read_bytes()[:-9])
    with pytest.raises(LsrError, match="its map of generated voxels is unreadable"):
        read("a.mha")


def test_the_sentence_outlives_the_removal_of_private_attributes():
    extend("a")
    for path in Path("a").glob("*.dcm"):
        image = pydicom.dcmread(path)
        image.remove_private_tags()
        image.save_as(path)
    assert main(["metal", "a", "b"]) == 0
    assert GENERATED in pydicom.dcmread("b/lsr-00001.dcm").DerivationDescription


def test_an_export_of_version_1_gives_its_map_and_can_be_replaced():
    shutil.copytree(Path(__file__).parents[1] / "version_1/extended", "old")
    old = read("old")
    assert old.extended
    np.testing.assert_array_equal(
        old.generated, np.pad(np.zeros((2, 24, 24)), [(0, 0), (2, 2), (2, 2)], constant_values=100)
    )
    assert main(["metal", "in", "old", "--force"]) == 0 and not Path("old/generated").exists()
