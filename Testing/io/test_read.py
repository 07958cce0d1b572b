import errno
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from file_samples import OBLIQUE, body, volume_file
from lsr_ct.errors import LsrError
from lsr_ct.io.read import read_mask, read_volume
from lsr_ct.io.sinograms import read_geometry
from lsr_ct.io.write import write_volume
from lsr_ct.volume.volume import Volume


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mhd"])
@pytest.mark.parametrize("shape", [(48, 48), (1, 48, 48), (1, 1, 48, 48)])
def test_a_single_slice(tmp_path, name, shape):
    sitk.WriteImage(sitk.GetImageFromArray(body(1).reshape(shape), isVector=False), str(tmp_path / name))
    np.testing.assert_array_equal(read_volume(tmp_path / name).voxels, body(1))


@pytest.mark.parametrize("name", ["a.nrrd", "a.nii", "a.nii.gz", "a.mha"])
@pytest.mark.parametrize(
    ("voxels", "vector", "cause"),
    [
        (np.where(body() > 600, np.nan, body()), False, "NaN"),
        (np.stack([body()] * 2), False, "4 dimensions"),
        (np.stack([body()] * 3, -1).astype(np.uint8), True, "colour"),
        (np.zeros((1, 1, 1), np.int16), False, "empty"),
    ],
)
def test_what_is_no_grey_volume_is_refused(tmp_path, name, voxels, vector, cause):
    sitk.WriteImage(sitk.GetImageFromArray(voxels, isVector=vector), str(tmp_path / name))
    with pytest.raises(LsrError, match=cause):
        read_volume(tmp_path / name)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nii", "a.nii.gz", "a.mha"])
@pytest.mark.parametrize("kept", [0, 60, -200])
@pytest.mark.parametrize("compress", [False, True])
def test_a_cut_file_is_refused_in_one_line(tmp_path, name, kept, compress):
    write_volume(Volume(body(), OBLIQUE), path := tmp_path / name, compress)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(LsrError, match="damaged or incomplete") as refusal:
        read_volume(path)
    assert "\n" not in str(refusal.value)


def test_a_mask_is_placed_by_its_geometry(tmp_path):
    scan = read_volume(volume_file(tmp_path / "scan.nrrd"))
    metal = scan.voxels > 2000
    whole = Volume(metal.astype(np.uint8) * 7, scan.affine).to_image()
    for index, image in enumerate([whole, whole[5:30, 30:10:-1, 1:], sitk.Compose(whole * 0, whole)]):
        sitk.WriteImage(image, str(path := tmp_path / f"{index}.seg.nrrd"))
        np.testing.assert_array_equal(read_mask(path, scan), metal)
    whole.SetOrigin((900, 0, 0))
    sitk.WriteImage(whole, str(path))
    with pytest.raises(LsrError, match="outside the scan"):
        read_mask(path, scan)
    sitk.WriteImage(sitk.GetImageFromArray(metal.astype(np.uint8)), str(path))
    with pytest.raises(LsrError, match="does not say where"):
        read_mask(path, scan)
    with pytest.raises(LsrError, match="no label map"):
        read_mask(tmp_path / "scan.nrrd", scan)


@pytest.mark.parametrize(
    ("name", "data"), [("a.mha",) * 2, ("a.nrrd",) * 2, ("a.nii.gz",) * 2, ("a.mhd", "a.zraw"), ("a.nhdr", "a.raw.gz")]
)
def test_a_flipped_bit_in_compressed_voxels_is_never_read(tmp_path, name, data):
    sitk.WriteImage(Volume(body(), OBLIQUE).to_image(), str(tmp_path / name), useCompression=True)
    np.testing.assert_array_equal(read_volume(tmp_path / name).voxels, body())
    whole = (tmp_path / data).read_bytes()
    for place in range(700, len(whole) - 8, 301):
        (tmp_path / data).write_bytes(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
        with pytest.raises(LsrError, match="damaged"):
            read_volume(tmp_path / name)


def test_a_mask_whose_axes_coincide_is_refused(tmp_path):
    image = nibabel.Nifti1Image(np.ones((8, 8, 4), np.uint8), None)
    image.set_sform([[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], 1)
    image.to_filename(tmp_path / "mask.nii")
    with pytest.raises(LsrError, match="axes coincide"):
        read_mask(tmp_path / "mask.nii", Volume(body(), OBLIQUE))


def test_a_file_that_cannot_be_read_is_named_with_the_systems_cause(tmp_path, monkeypatch):
    scan = read_volume(path := volume_file(tmp_path / "a.nrrd"))

    def deny(path, *_, **__):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    monkeypatch.setattr(Path, "open", deny)
    for attempt in (read_volume, lambda path: read_mask(path, scan), lambda path: read_geometry(path, (4, 4))):
        with pytest.raises(LsrError, match=r"Cannot read .*a\.nrrd: Permission denied"):
            attempt(path)
