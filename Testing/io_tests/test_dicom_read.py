import shutil
import subprocess
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from file_samples import PATIENT_ID, body, outside_field, slices_of, store, write_enhanced, write_slices
from lsr_ct.errors import LsrError
from lsr_ct.io.read import read_volume
from lsr_ct.settings import Settings
from lsr_ct.volume.stack import Stack
from pydicom import uid

HU = body(metal=True)
AFFINE = np.array([[8, 0, 0, -188], [0, 6, 0, -141], [0, 0, 3, -50], [0, 0, 0, 1]])
REAL = Path(__file__).parents[3] / "shared/ct/real/spine-hardware-dicom"


def assert_clean(path, series=None, hu=HU):
    volume = read_volume(path, series)
    assert volume.voxels.dtype == np.int16 and volume.slice_shifts is None
    np.testing.assert_array_equal(volume.voxels, hu)
    np.testing.assert_allclose(volume.affine, AFFINE)


def rescaled_per_slice():
    scales = [(1, -1024), (0.5, 0), (1, 1000), (0.25, -1024)]
    return [
        store(dataset, hu, *scale, signed=True) for dataset, hu, scale in zip(slices_of(HU), HU, scales, strict=True)
    ]


def test_a_cd_with_everything_else_on_it(tmp_path):
    cd, slices = tmp_path / "Données é", slices_of(HU)
    write_slices(slices[:2], cd / "DICOM/ST0/SE0")
    write_slices(slices[2:], cd / "DICOM/ST0/SE1")
    shutil.copytree(cd / "DICOM/ST0/SE0", cd / "copy")
    scout = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
    write_slices(slices_of(HU[:2], 1, **scout) + slices_of(HU[:1], **scout), cd / "DICOM/ST0/SE0", "SCOUT{}")
    write_slices(slices_of(HU[:1, :20], ImageOrientationPatient=[0, 1, 0, 0, 0, -1]), cd / "DICOM/ST0/SE0", "REF{}")
    dose = slices_of(HU[:1], 999, ImagePositionPatient=None)
    write_slices(dose, cd / "DICOM/ST0/SE0", "DOSE{}", uid.SecondaryCaptureImageStorage)
    write_slices(slices_of(HU, 7, Modality="PT"), cd / "PET", kind=uid.PositronEmissionTomographyImageStorage)
    write_slices([pydicom.Dataset()], cd, "DICOMDIR", uid.MediaStorageDirectoryStorage)
    for name, content in {"README.TXT": b"hello", "LOCK": b"", "viewer.exe": bytes(range(256)) * 9}.items():
        (cd / "DICOM/ST0/SE0" / name).write_bytes(content)
    assert_clean(cd)
    assert_clean(cd / "DICOMDIR")


@pytest.mark.parametrize("enhanced", [False, True])
@pytest.mark.parametrize(
    "tool",
    ["dcmconv +te", "dcmconv +ti", "dcmconv +tb", "dcmconv +td", "dcmconv +ti -F", "dcmcrle", "dcmcjpeg", "dcmcjpls"],
)
def test_transfer_syntaxes_with_a_rescale_for_each_slice(tmp_path, tool, enhanced):
    if not shutil.which(tool.split()[0]):
        pytest.skip("needs DCMTK")
    for path in (write_enhanced if enhanced else write_slices)(rescaled_per_slice(), tmp_path).iterdir():
        subprocess.run([*tool.split(), path, path], check=True)
    assert_clean(tmp_path)


def test_jpeg_2000(tmp_path):
    writer = sitk.ImageFileWriter()
    writer.SetImageIO("GDCMImageIO")
    writer.KeepOriginalImageUIDOn()
    writer.UseCompressionOn()
    writer.SetCompressor("JPEG2000")
    for path in write_slices(slices_of(HU), tmp_path / "plain").iterdir():
        writer.SetFileName(str(tmp_path / f"{path.name}.dcm"))
        writer.Execute(sitk.ReadImage(str(path), sitk.sitkInt16, imageIO="GDCMImageIO"))
    shutil.rmtree(tmp_path / "plain")
    assert pydicom.dcmread(next(tmp_path.iterdir())).file_meta.TransferSyntaxUID == uid.JPEG2000Lossless
    assert_clean(tmp_path)


def test_twelve_signed_bits(tmp_path):
    slices = slices_of(HU, BitsStored=12, HighBit=11)
    for dataset, hu in zip(slices, HU, strict=True):
        store(dataset, hu, intercept=1024, signed=True).PixelData = ((hu - 1024) & 0xFFF).tobytes()
    assert_clean(write_slices(slices, tmp_path))


@pytest.mark.parametrize(("slope", "top", "dtype"), [(10, 60000, np.int32), (0.5, 3071.5, np.float32)])
def test_values_beyond_int16(tmp_path, slope, top, dtype):
    hu = HU // 10 * 10.0
    hu[2, 5, 5] = top
    slices = [store(dataset, values, slope, -2000) for dataset, values in zip(slices_of(HU), hu, strict=True)]
    voxels = read_volume(write_slices(slices, tmp_path)).voxels
    assert voxels.dtype == dtype
    np.testing.assert_array_equal(voxels, hu)


@pytest.mark.parametrize(("stored", "signed", "expected"), [(-2000, True, -3024), (63536, False, -2048)])
def test_declared_padding_is_dark_and_the_same_in_every_slice(tmp_path, stored, signed, expected):
    slices = slices_of(HU)
    for dataset, hu, intercept in zip(slices, HU, (-1024, -1030, -1024, -1100), strict=True):
        store(dataset, np.where(outside_field(), stored + intercept, hu.astype(int)), 1, intercept, signed)
        dataset.add_new("PixelPaddingValue", "SS" if signed else "US", stored)
    assert_clean(write_slices(slices, tmp_path), hu=np.where(outside_field(), expected, HU))


@pytest.mark.parametrize(("right", "down"), [(-1, 1), (-1, -1), (1, -1)], ids=["feet first", "prone", "both"])
def test_lying_another_way_gives_the_same_slices(tmp_path, right, down):
    positions = [(-188 * right, -141 * down, 3 * index - 50) for index in range(4)]
    slices = slices_of(HU[:, ::down, ::right], positions=positions, ImageOrientationPatient=[right, 0, 0, 0, down, 0])
    stack = Stack(read_volume(write_slices(slices, tmp_path)), Settings())
    np.testing.assert_array_equal(stack.voxels[:: right * down], HU)


def test_tilted_and_uneven_slices_keep_their_places(tmp_path):
    positions = np.array([(-188, -141, z) for z in (0, 2.5, 5, 10)])
    slices = slices_of(HU, positions=positions.tolist(), ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28])
    volume = read_volume(write_slices(slices, tmp_path))
    np.testing.assert_array_equal(volume.voxels, HU)
    placed = volume.affine[:3, 3] + np.outer(range(4), volume.affine[:3, 2]) + volume.slice_shifts
    np.testing.assert_allclose(placed, positions, atol=1e-9)
    np.testing.assert_allclose(volume.affine[:3, 1], [0, 5.76, -1.68])


def test_one_file_is_one_slice(tmp_path):
    assert_clean(write_slices(slices_of(HU[:1]), tmp_path) / "IM000", hu=HU[:1])


def test_several_series_are_listed_without_the_patient(tmp_path):
    write_slices(slices_of(HU) + slices_of(HU[:3] + 1, 10), tmp_path)
    with pytest.raises(LsrError, match=r"2 CT series.*--series: 2 \(Thorax.*4 slices\); 10 \(.*3 slices\)") as refusal:
        read_volume(tmp_path)
    assert "Müller" not in str(refusal.value) and PATIENT_ID not in str(refusal.value)
    assert_clean(tmp_path, "2")
    assert_clean(tmp_path, "2.25.1010", HU[:3] + 1)
    with pytest.raises(LsrError, match="no CT series '3'"):
        read_volume(tmp_path, "3")


@pytest.mark.parametrize(
    ("slices", "cause"),
    [
        (slices_of(HU) + slices_of(HU + 1), "repeat another's position, as in 4D"),
        (slices_of(HU, Modality="MR"), "MR images, not CT"),
        (slices_of(HU)[:2] + slices_of(HU, PixelSpacing=[1, 1])[2:], "differ in matrix or pixel size"),
        (slices_of(HU) + slices_of(HU, ImageOrientationPatient=[0, 1, 0, 0, 0, 1]), "not parallel"),
        (slices_of(HU, Rows=60000, Columns=60000), "limits are"),
        ([], "no CT slices"),
    ],
)
def test_refusals_name_the_cause(tmp_path, slices, cause):
    with pytest.raises(LsrError, match=cause):
        read_volume(write_slices(slices, tmp_path))


@pytest.mark.parametrize("kept", [0, 100, 132, 140, 200, 330, 500, 800, 1500, -1])
def test_a_cut_file_is_named(tmp_path, kept):
    path = write_slices(slices_of(HU), tmp_path) / "IM002"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(LsrError, match="IM002 is incomplete"):
        read_volume(tmp_path)


@pytest.mark.skipif(not REAL.exists(), reason="needs the real scans")
def test_a_real_series_agrees_with_simpleitk():
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(REAL)))
    volume = read_volume(REAL)
    np.testing.assert_array_equal(volume.voxels, sitk.GetArrayFromImage(image))
    np.testing.assert_allclose([volume.affine[:3, 3], volume.spacing], [image.GetOrigin(), image.GetSpacing()])
