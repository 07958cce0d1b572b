import shutil
import subprocess
import sys
from datetime import datetime, timedelta, timezone

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from file_samples import (
    FRAME_UID,
    PATIENT_ID,
    PATIENT_NAME,
    STUDY_UID,
    body,
    item,
    outside_field,
    slices_of,
    store,
    write_enhanced,
    write_slices,
)
from lsr_ct import write as write_result
from lsr_ct.errors import LsrError
from lsr_ct.io.read import read_volume
from lsr_ct.record import Record, Result, SliceRecord
from lsr_ct.settings import Settings
from lsr_ct.volume.volume import Volume
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

HU = np.where(outside_field(), -3024, body(metal=True)).astype(np.int16)
READ_IN_SLICER = """
import sys, numpy, slicer, slicer.util
scene, logic = slicer.vtkMRMLScene(), slicer.vtkSlicerVolumesLogic()
logic.SetMRMLScene(scene)
node = logic.AddArchetypeVolume(sys.argv[1], "result", 0)
numpy.savez(sys.argv[2], slicer.util.arrayFromVolume(node), node.GetOrigin(), node.GetSpacing())
"""


def signed_slices(**attributes):
    return [store(d, hu, signed=True) for d, hu in zip(slices_of(HU, **attributes), HU, strict=True)]


def derive(source, folder, margin=0):
    """Write the source again as a result, with `margin` voxels of air around each slice."""
    scan = read_volume(source)
    margins = [(0, 0), (margin, margin), (margin, margin)]
    voxels = np.pad(scan.voxels, margins, constant_values=-1000)
    affine = scan.affine.copy()
    affine[:, 3] = affine @ (-margin, -margin, 0, 1)
    volume = Volume(voxels, affine, scan.slice_shifts)
    generated = Volume(
        np.pad(np.zeros_like(scan.voxels, np.uint8), margins, constant_values=100), affine, scan.slice_shifts
    )
    settings = Settings(metal=True, truncation=margin > 0)
    record = Record(settings=settings, slices=[SliceRecord(index=1, task="metal", method="lsr")])
    write_result(Result(volume=volume, generated=generated, record=record), folder, source=scan)
    return record, scan, volume, [pydicom.dcmread(path) for path in sorted(folder.glob("*.dcm"))]


def test_the_series_is_derived_from_its_source(tmp_path):
    slices = signed_slices()
    for current, dataset in zip((100, 90, 100, 90), slices, strict=True):
        dataset.XRayTubeCurrent = current
    slices[0].add_new(0x00091001, "LO", "private")
    _, scan, _, written = derive(write_slices(slices, tmp_path / "in"), tmp_path / "out")
    assert len({image.SeriesInstanceUID for image in written} - {slices[0].SeriesInstanceUID}) == 1
    assert [image.XRayTubeCurrent for image in written] == [100, 90, 100, 90]
    assert len({image.SOPInstanceUID for image in written + slices}) == 8
    for image, frame, hu in zip(written, scan.frames, HU, strict=True):
        assert (image.PatientName, image.PatientID) == (PATIENT_NAME, PATIENT_ID)
        assert (image.StudyInstanceUID, image.FrameOfReferenceUID) == (STUDY_UID, FRAME_UID)
        assert image.ImageType[:2] == ["DERIVED", "SECONDARY"]
        assert "processed, not for diagnosis" in image.SeriesDescription and "metal" in image.DerivationDescription
        assert image.SourceImageSequence[0].ReferencedSOPInstanceUID == frame.header.SOPInstanceUID
        assert image.PixelPaddingValue * image.RescaleSlope + image.RescaleIntercept == -3024
        assert 0x00091001 not in image
        np.testing.assert_array_equal(image.pixel_array * image.RescaleSlope + image.RescaleIntercept, hu)


def test_an_extended_field_reads_back_with_simpleitk_and_is_the_only_ct(tmp_path):
    source = write_slices(signed_slices(ReconstructionDiameter=288, DataCollectionDiameter=300), tmp_path / "in")
    *_, volume, written = derive(source, tmp_path / "out", margin=5)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "out")))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), volume.voxels)
    np.testing.assert_allclose([image.GetOrigin(), image.GetSpacing()], [(-228, -171, -50), (8, 6, 3)])
    assert (written[0].ReconstructionDiameter, written[0].DataCollectionDiameter) == (58 * 8, 300)
    everything = [pydicom.dcmread(path) for path in (tmp_path / "out").rglob("*.dcm")]
    assert sorted(dataset.Modality for dataset in everything) == ["CT"] * 4 + ["RTSTRUCT"]


def test_slicer_reads_it_back(tmp_path):
    *_, volume, _ = derive(write_slices(signed_slices(), tmp_path / "in"), tmp_path / "out", margin=5)
    subprocess.run(
        [sys.executable, "-c", READ_IN_SLICER, tmp_path / "out/lsr-00001.dcm", tmp_path / "seen"], check=True
    )
    voxels, origin, spacing = np.load(tmp_path / "seen.npz").values()
    np.testing.assert_array_equal(voxels, volume.voxels)
    np.testing.assert_allclose([origin, spacing], [(228, 171, -50), (8, 6, 3)])


def test_each_slice_keeps_its_own_position(tmp_path):
    positions, axes = [[-188.123, -141.5, z] for z in (-0.7, 1.8, 4.3, 19.3)], [1, 0, 0, 0, 0.96, -0.28]
    source = write_slices(signed_slices(positions=positions, ImageOrientationPatient=axes), tmp_path / "in")
    *_, written = derive(source, tmp_path / "out")
    assert [image.ImagePositionPatient for image in written] == positions
    assert all(image.ImageOrientationPatient == axes and image.PixelSpacing == [6, 8] for image in written)


@pytest.mark.parametrize(("slope", "top"), [(1, 60000), (0.25, 3071.25)])
def test_values_beyond_int16_survive(tmp_path, slope, top):
    hu = body().astype(float)
    hu[1, 9, 9] = top
    slices = [store(dataset, values, slope) for dataset, values in zip(slices_of(hu), hu, strict=True)]
    derive(write_slices(slices, tmp_path / "in"), tmp_path / "out")
    np.testing.assert_array_equal(read_volume(tmp_path / "out").voxels, hu)


@pytest.mark.parametrize(("charset", "name"), [("ISO_IR 192", "山田^太郎"), ("ISO_IR 144", "Иванов^Иван")])
def test_names_in_other_scripts_survive(tmp_path, charset, name):
    slices = signed_slices(SpecificCharacterSet=charset, PatientName=name, SeriesDescription=name[::-1] * 5)
    assert derive(write_slices(slices, tmp_path / "in"), tmp_path / "out")[-1][0].PatientName == name


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize("write", [write_slices, write_enhanced])
def test_dciodvfy_finds_no_error(tmp_path, write):
    derive(write(signed_slices(), tmp_path / "in"), tmp_path / "out", margin=3)
    for path, kind in (("lsr-00002.dcm", "CTImage"), ("structures/lsr-structures.dcm", "RTStructureSet")):
        done = subprocess.run(["dciodvfy", tmp_path / "out" / path], capture_output=True, text=True, errors="replace")
        assert kind in done.stderr and "Error" not in done.stderr, done.stderr


def test_what_describes_the_image_is_kept(tmp_path):
    kept = {
        "BurnedInAnnotation": "YES",
        "LossyImageCompression": "01",
        "ReconstructionDiameter": 288,
        "DataCollectionCenterPatient": [1, 2, 3],
        "ContrastBolusAgent": "Iohexol",
        "ContrastBolusVolume": 80,
        "TimezoneOffsetFromUTC": "+1300",
        "SliceLocation": 77.5,
        "RescaleType": "HU_MOD",
        "MultienergyCTAcquisition": "YES",
        "MultienergyCTCharacteristicsSequence": [item(MonoenergeticEnergyEquivalent=70)],
    }
    slices = signed_slices(ImageType=["ORIGINAL", "PRIMARY", "AXIAL", "VMI"], **kept)
    slices[0].add_new("LargestImagePixelValue", "SS", 9)
    image = derive(write_slices(slices, tmp_path / "in"), tmp_path / "out")[-1][0]
    assert {keyword: image.get(keyword) for keyword in kept} == {keyword: slices[0].get(keyword) for keyword in kept}
    assert image.ImageType == ["DERIVED", "SECONDARY", "AXIAL", "VMI"] and "LargestImagePixelValue" not in image
    written = datetime.strptime(image.SeriesDate + image.SeriesTime + "+1300", "%Y%m%d%H%M%S%z")
    assert abs(written - datetime.now(timezone.utc)) < timedelta(minutes=10)


def test_an_enhanced_file_passes_on_its_acquisition(tmp_path):
    (path,) = write_enhanced(signed_slices(MultienergyCTAcquisition="YES"), tmp_path / "in").iterdir()
    whole = pydicom.dcmread(path)
    shared = whole.SharedFunctionalGroupsSequence[0]
    shared.CTReconstructionSequence = [item(ConvolutionKernel="Qr40", ReconstructionDiameter=288)]
    shared.CTXRayDetailsSequence = [item(KVP=80), item(KVP=140)]
    shared.CTImageFrameTypeSequence = [item(FrameType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE", "VMI"])]
    shared.MultienergyCTCharacteristicsSequence = [item(MonoenergeticEnergyEquivalent=70)]
    for current, groups in enumerate(whole.PerFrameFunctionalGroupsSequence):
        groups.CTExposureSequence = [item(XRayTubeCurrentInmA=100.2 + current)]
    whole.save_as(path)
    written = derive(tmp_path / "in", tmp_path / "out")[-1]
    assert [image.XRayTubeCurrent for image in written] == [103, 102, 101, 100]
    image = written[0]
    assert (image.ConvolutionKernel, image.ReconstructionDiameter, image.KVP) == ("Qr40", 288, None)
    assert image.ImageType[2:] == ["AXIAL", "VMI"]
    assert image.MultienergyCTCharacteristicsSequence[0].MonoenergeticEnergyEquivalent == 70
    assert [rays.KVP for rays in image.MultienergyCTAcquisitionSequence[0].CTXRayDetailsSequence] == [80, 140]


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("Müller Gated 50%", "LSR processed, not for diagnosis: Müller Gated 50%"),
        ("Thorax Abdomen Standard Gated 50%", "LSR, not for diagnosis: Thorax Abdomen Standard Gated 50%"),
        ("x" * 50 + " Gated 50%", "LSR " + "x" * 50 + " Gated 50%"),
        ("A" + "x" * 53 + " Gated 50%", "LSR A" + "x" * 27 + ".." + "x" * 20 + " Gated 50%"),
        ("LSR processed, not for diagnosis: Neck", "LSR processed, not for diagnosis: Neck"),
        (None, "LSR processed, not for diagnosis"),
    ],
)
def test_the_description_keeps_its_end(tmp_path, description, expected):
    source = write_slices(signed_slices(SeriesDescription=description), tmp_path / "in")
    assert derive(source, tmp_path / "out")[-1][0].SeriesDescription == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("keyword", "kind", "content"),
    [
        ("KVP", "DS", b"119,75"),
        ("PatientWeight", "DS", b"70 kg "),
        ("SliceThickness", "DS", b"3,0 "),
        ("WindowCenter", "DS", b"soft"),
        ("ReconstructionDiameter", "DS", b"NaN "),
        ("XRayTubeCurrent", "IS", b"high"),
        ("SeriesNumber", "IS", b"2a"),
        ("WindowWidth", "LO", b"wide"),
        ("ContributingEquipmentSequence", "LO", b"none"),
        ("CTDIvol", "FD", b"12"),
        ("TimezoneOffsetFromUTC", "SH", b"CET "),
    ],
)
def test_a_malformed_attribute_costs_no_result(tmp_path, keyword, kind, content):
    for path in write_slices(signed_slices(), tmp_path / "in").iterdir():
        dataset = pydicom.dcmread(path)
        dataset[keyword] = RawDataElement(Tag(keyword), kind, len(content), content, 0, False, True)
        dataset.save_as(path)
    record, *_ = derive(tmp_path / "in", tmp_path / "out")
    np.testing.assert_array_equal(read_volume(tmp_path / "out").voxels, HU)
    if keyword not in ("SeriesNumber", "TimezoneOffsetFromUTC"):
        assert record.notes == [f"The new series leaves out what is malformed in its source: {keyword}."]


def test_a_result_is_matched_to_its_source_by_position(tmp_path):
    scan = read_volume(write_slices(signed_slices(), tmp_path / "in"))

    def write(voxels, affine):
        blank = Volume(np.zeros(voxels.shape, np.uint8), affine)
        result = Result(volume=Volume(voxels, affine), generated=blank, record=Record(settings=Settings(metal=True)))
        write_result(result, tmp_path / "out", source=scan, force=True)

    write(scan.voxels[::-1], scan.affine @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, -1, 3], [0, 0, 0, 1]])
    np.testing.assert_array_equal(read_volume(tmp_path / "out").voxels, HU)
    for voxels, affine in ((scan.voxels[:3], scan.affine), (scan.voxels, scan.affine + np.diag([0, 0, 1, 0]))):
        with pytest.raises(LsrError, match="does not lie on the slices"):
            write(voxels, affine)
