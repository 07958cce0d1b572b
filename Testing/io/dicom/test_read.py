import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from file_samples import PATIENT_ID, body, item, outside_field, slices_of, store, write_enhanced, write_slices
from lsr_ct.errors import LsrError, PhaseChoiceError
from lsr_ct.io.dicom.frames import masked
from lsr_ct.io.read import read_volume
from lsr_ct.settings import Settings
from lsr_ct.volume.stack import Stack
from lsr_ct.volume.volume import StatedFields
from pydicom import uid

HU = body(metal=True)
AFFINE = np.array([[8, 0, 0, -188], [0, 6, 0, -141], [0, 0, 3, -50], [0, 0, 0, 1]])
REAL = Path(__file__).parents[4] / "shared/ct/real/spine-hardware-dicom"


def assert_clean(path, series=None, hu=HU, phase=None):
    volume = read_volume(path, series, phase)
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
    assert "lies across the slices" in read_volume(cd).notes[0]
    assert_clean([path for path in cd.rglob("*") if path.is_file()])
    assert_clean(shutil.make_archive(tmp_path / "study", "zip", cd))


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
    with pytest.raises(LsrError, match=r"2 CT series: 2 \(Thorax.*4 slices\); 10 \(.*3 slices\)") as refusal:
        read_volume(tmp_path)
    assert "Müller" not in str(refusal.value) and PATIENT_ID not in str(refusal.value)
    assert_clean(tmp_path, "2")
    assert_clean(tmp_path, "2.25.1010", HU[:3] + 1)
    with pytest.raises(LsrError, match="no CT series '3'"):
        read_volume(tmp_path, "3")


@pytest.mark.parametrize(
    ("slices", "cause"),
    [
        (slices_of(HU) + slices_of(HU + 1), "repeat another's position"),
        (slices_of(HU, Modality="MR"), "MR images, not CT"),
        (slices_of(HU)[:2] + slices_of(HU, PixelSpacing=[1, 1])[2:], "differ in matrix or pixel size"),
        (slices_of(HU) + slices_of(HU, ImageOrientationPatient=[0, 1, 0, 0, 0, 1]), "not parallel"),
        (slices_of(HU, Rows=60000, Columns=60000), "limits are"),
        ([], "no CT slices"),
        (slices_of(HU)[:2] + slices_of(HU, PatientID="other")[2:], "more than one patient"),
        (slices_of(HU, PixelSpacing=None), "This series has no valid PixelSpacing"),
        (slices_of(HU, PixelSpacing=[0, 0]), "no valid PixelSpacing"),
        (slices_of(HU, NumberOfFrames=2), "a position for each of its frames"),
        (slices_of(HU, RescaleType="EDW"), "another quantity.*EDW"),
        (slices_of(HU, RescaleType="ml/100ml/min"), "another quantity"),
        (slices_of(HU, ImageType=["DERIVED", "PRIMARY", "AXIAL", "EFF_ATOMIC_NUM"]), "another quantity"),
        (slices_of(HU, ImageType=["DERIVED", "SECONDARY", "PERFUSION"]), "another quantity"),
        (
            slices_of(HU, RealWorldValueMappingSequence=[item(MeasurementUnitsCodeSequence=[item(CodeValue="mg/ml")])]),
            "another quantity.*mg/ml",
        ),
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


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize(
    ("keyword", "value", "cause"),
    [
        ("ImageOrientationPatient", [1, 0, 0, 0, 0.999998, 0.002], "lies 0.11 degrees off"),
        ("ImageOrientationPatient", [1, 0, 0, 0, 0.94, 0.341], "lies 20 degrees off"),
        ("ImageOrientationPatient", [0, 1, 0, -1, 0, 0], "turned or mirrored"),
        ("ImageOrientationPatient", None, "no valid ImageOrientationPatient"),
        ("ImagePositionPatient", None, "no valid ImagePositionPatient"),
        ("PixelSpacing", None, "no valid PixelSpacing"),
        ("RescaleIntercept", None, "no valid RescaleIntercept"),
        ("RescaleSlope", None, "no valid RescaleSlope"),
        ("Modality", None, None),
        ("ImageOrientationPatient", [1, 0, 0, 0, 1, 1e-12], None),
    ],
)
def test_an_odd_slice_is_read_or_named(tmp_path, place, keyword, value, cause):
    slices = slices_of(HU)
    setattr(slices[place], keyword, value)
    write_slices(slices, tmp_path)
    if cause is None:
        np.testing.assert_array_equal(read_volume(tmp_path).voxels, HU)
    else:
        with pytest.raises(LsrError, match=f"The slice .*IM00.* {cause}"):
            read_volume(tmp_path)


def test_a_slice_that_a_failed_copy_left_as_zeros_is_named(tmp_path):
    (write_slices(slices_of(HU), tmp_path) / "IM001").write_bytes(bytes(5000))
    with pytest.raises(LsrError, match="IM001 is incomplete"):
        read_volume(tmp_path)


@pytest.mark.parametrize(
    ("signed", "value", "limit", "fill"),
    [(True, -2000, -1500, -3024), (True, -1500, -2000, -3024), (False, 65535, 65035, -2048)],
)
def test_a_range_of_padding_becomes_one_value(tmp_path, signed, value, limit, fill):
    slices = slices_of(HU)
    ramp = np.linspace(value, limit, outside_field().sum()).round()
    for dataset, hu in zip(slices, HU.astype(int), strict=True):
        hu[outside_field()] = ramp - 1024
        store(dataset, hu, signed=signed)
        dataset.add_new("PixelPaddingValue", "SS" if signed else "US", value)
        dataset.add_new("PixelPaddingRangeLimit", "SS" if signed else "US", limit)
    assert_clean(write_slices(slices, tmp_path), hu=np.where(outside_field(), fill, HU))


def test_the_header_states_the_fields(tmp_path):
    stated = {"ReconstructionDiameter": 250, "DataCollectionDiameter": 500, "DataCollectionCenterPatient": [1, -2, 9]}
    assert read_volume(write_slices(slices_of(HU, **stated), tmp_path)).fields == StatedFields(
        reconstruction_diameter_mm=250, data_collection_diameter_mm=500, data_collection_centre_mm=(1, -2)
    )


@pytest.mark.parametrize(
    ("keyword", "values", "words"),
    [
        ("NominalPercentageOfRespiratoryPhase", (5, 50, 100), "50% of the breath"),
        ("TemporalPositionIdentifier", (2, 9, 10), "time point 9"),
        ("AcquisitionNumber", (1, 2, 3), "acquisition 2"),
        ("SeriesDescription", ("Gated 0% Müller", "Gated 10% Müller", "Gated 20% Müller"), r"Gated 10% \*"),
        ("AcquisitionTime", ("090000", "090100", "100000"), "pass 2"),
    ],
)
def test_one_phase_of_several(tmp_path, keyword, values, words):
    phases = [slices_of(HU + number, **{keyword: value}) for number, value in enumerate(values)]
    for index, dataset in enumerate(phases[1]):
        dataset.AcquisitionTime = f"0901{index:02d}"
    write_slices(phases[2] + phases[0] + phases[1], tmp_path)
    with pytest.raises(PhaseChoiceError, match=rf"3 phases: 1 .*; 2 \({words}, 4 slices\)"):
        read_volume(tmp_path)
    for number in range(3):
        assert_clean(tmp_path, hu=HU + number, phase=number + 1)
    with pytest.raises(PhaseChoiceError, match="no phase 4"):
        read_volume(tmp_path, phase=4)


def test_two_parts_that_share_one_position_are_no_phases(tmp_path):
    lower = slices_of(HU, AcquisitionNumber=1)
    upper = slices_of(HU, positions=[(-188, -141, 3 * index - 41) for index in range(4)], AcquisitionNumber=2)
    with pytest.raises(LsrError, match="1 of the 8 slices repeat"):
        read_volume(write_slices(lower + upper, tmp_path), phase=1)


def test_a_zip_is_read_in_place_and_checked(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "Study.ZIP", "w") as archive:
        for file in write_slices(slices_of(HU), tmp_path / "in").iterdir():
            archive.write(file, f"../DICOM/{file.name}")
            archive.writestr(f"__MACOSX/DICOM/._{file.name}", b"\0" * 200)
    assert_clean(path)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["Study.ZIP", "in"]
    content = path.read_bytes()
    for damaged in (content[:3000] + bytes([content[3000] ^ 1]) + content[3001:], content[:-50]):
        path.write_bytes(damaged)
        with pytest.raises(LsrError, match=r"archive .* is incomplete or damaged"):
            read_volume(path)


@pytest.mark.skipif(not shutil.which("dcmcjpls"), reason="needs DCMTK")
def test_a_useless_temporary_folder_is_not_blamed_on_the_scan(tmp_path, monkeypatch):
    for path in write_slices(slices_of(HU), tmp_path / "in").iterdir():
        subprocess.run(["dcmcjpls", path, path], check=True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(LsrError, match=r"^The temporary folder is full or cannot be written"):
        read_volume(tmp_path / "in")


@pytest.mark.parametrize(
    ("name", "description", "shown"),
    [
        ("Sample-Person^Test", "Person Thorax", "* Thorax"),
        ("O'Neil^J", "ONEIL J. Abdomen 1.0 B30f", "* *. Abdomen 1.0 B30f"),
        ("Müller^Zoë", "MUELLER_zoe Muller Hals", "*_* * Hals"),
        ("Featherstonehaugh", "Kopf Featherst", "Kopf *"),
        ("王^伟", "王胸部 5mm", "* 5mm"),
        ("An^Li", "Standard Liver Li 50%", "Standard Liver * 50%"),
        ("X", "Chest 345 00345", "Chest * *"),
        ("X", "Chest 19570312 12.03.57 1957-03-12", "Chest * * *"),
        ("X", "Chest 12 Mar 57, 3/12/57", "Chest * * *, *"),
    ],
)
def test_a_description_in_a_message_names_nobody(name, description, shown):
    assert masked(description, item(PatientName=name, PatientID="000345", PatientBirthDate="19570312")) == shown
