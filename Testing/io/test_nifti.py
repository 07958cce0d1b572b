import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from file_samples import OBLIQUE, TILTED, body, volume_file
from lsr_ct.io.read import read_volume
from lsr_ct.volume.volume import Volume


@pytest.mark.parametrize("names", [("ct.nii", "ct.nii.gz"), ("ct.nii.gz", "ct.nii")])
def test_the_named_nifti_is_the_one_read(tmp_path, names):
    for seed, name in enumerate(names):
        volume_file(tmp_path / name, body(seed=seed))
    for seed, name in enumerate(names):
        np.testing.assert_array_equal(read_volume(tmp_path / name).voxels, body(seed=seed))


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 1), (1, 2), (0, 2), (1, 0), (0, 0)])
def test_nifti_lies_where_simpleitk_puts_it(tmp_path, qform_code, sform_code):
    image = nibabel.Nifti1Image(body().T, None, nibabel.Nifti1Header(endianness=">"), dtype=">i2")
    image.set_qform(OBLIQUE, qform_code)
    image.set_sform(OBLIQUE + np.outer([5, 0, 0, 0], [0, 0, 0, 1]), sform_code)
    image.header.set_slope_inter(2, -7)
    image.to_filename(path := tmp_path / "a.nii")
    ours, theirs = read_volume(path), Volume.from_image(sitk.ReadImage(str(path)))
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-4)
    np.testing.assert_array_equal(ours.voxels, theirs.voxels)


@pytest.mark.parametrize("qform_code", [0, 1])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_a_sheared_nifti_keeps_its_shear(tmp_path, qform_code, kind):
    image = kind(body().T, np.diag([-1, -1, 1, 1]) @ TILTED)
    image.set_qform(image.affine, qform_code)
    image.to_filename(tmp_path / "a.nii.gz")
    np.testing.assert_allclose(read_volume(tmp_path / "a.nii.gz").affine, TILTED, atol=1e-5)


def test_nifti_in_microns(tmp_path):
    image = nibabel.Nifti1Image(body().T, np.diag([-1, -1, 1, 1]) @ OBLIQUE)
    image.header.set_xyzt_units("micron", "sec")
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(read_volume(tmp_path / "a.nii").affine[:3], OBLIQUE[:3] / 1000, atol=1e-8)
