import shutil
import subprocess
import sys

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
    outside_field,
    slices_of,
    store,
    write_enhanced,
    write_slices,
)
from lsr_ct.io.dicom.write import write_series
from lsr_ct.io.read import read_volume
from lsr_ct.record import Record, SliceRecord
from lsr_ct.result import Result
from lsr_ct.settings import Settings
from lsr_ct.volume.volume import Volume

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
    voxels = np.pad(scan.voxels, [(0, 0), (margin, margin), (margin, margin)], constant_values=-1000)
    affine = scan.affine.copy()
    affine[:, 3] = affine @ (-margin, -margin, 0, 1)
    volume = Volume(voxels, affine, scan.slice_shifts)
    generated = Volume(np.uint8(100) * (voxels == -1000), affine, scan.slice_shifts)
    settings = Settings(metal=True, truncation=margin > 0)
    record = Record(settings=settings, slices=[SliceRecord(index=1, task="metal", method="lsr")])
    write_series(Result(volume=volume, generated=generated, record=record), scan.frames, folder)
    return scan, volume, [pydicom.dcmread(path) for path in sorted(folder.glob("*.dcm"))]


def test_the_series_is_derived_from_its_source(tmp_path):
    slices = signed_slices()
    slices[0].add_new(0x00091001, "LO", "private")
    scan, _, written = derive(write_slices(slices, tmp_path / "in"), tmp_path / "out")
    assert len({image.SeriesInstanceUID for image in written} - {slices[0].SeriesInstanceUID}) == 1
    assert len({image.SOPInstanceUID for image in written + slices}) == 8
    for image, frame, hu in zip(written, scan.frames, HU, strict=True):
        assert (image.PatientName, image.PatientID) == (PATIENT_NAME, PATIENT_ID)
        assert (image.StudyInstanceUID, image.FrameOfReferenceUID) == (STUDY_UID, FRAME_UID)
        assert image.ImageType[:2] == ["DERIVED", "SECONDARY"]
        assert "processed, not for diagnosis" in image.SeriesDescription and "metal" in image.DerivationDescription
        assert image.SourceImageSequence[0].ReferencedSOPInstanceUID == frame.header.SOPInstanceUID
        assert image.PixelPaddingValue * image.RescaleSlope + image.RescaleIntercept == -3024
        assert not any(element.tag.is_private for element in image)
        np.testing.assert_array_equal(image.pixel_array * image.RescaleSlope + image.RescaleIntercept, hu)
    assert not (tmp_path / "out/generated").exists()


def test_an_extended_field_and_its_map_read_back_with_simpleitk(tmp_path):
    _, volume, written = derive(write_slices(signed_slices(), tmp_path / "in"), tmp_path / "out", margin=5)
    for folder, expected in (("out", volume.voxels), ("out/generated", 100 * (volume.voxels == -1000))):
        image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / folder)))
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image), expected)
        np.testing.assert_allclose([image.GetOrigin(), image.GetSpacing()], [(-228, -171, -50), (8, 6, 3)])
    assert pydicom.dcmread(tmp_path / "out/generated/lsr-00001.dcm").SeriesInstanceUID != written[0].SeriesInstanceUID
    np.testing.assert_array_equal(read_volume(tmp_path / "out").voxels, volume.voxels)


def test_slicer_reads_it_back(tmp_path):
    pytest.importorskip("vtk")
    _, volume, _ = derive(write_slices(signed_slices(), tmp_path / "in"), tmp_path / "out", margin=5)
    subprocess.run(
        [sys.executable, "-c", READ_IN_SLICER, tmp_path / "out/lsr-00001.dcm", tmp_path / "seen"], check=True
    )
    voxels, origin, spacing = np.load(tmp_path / "seen.npz").values()
    np.testing.assert_array_equal(voxels, volume.voxels)
    np.testing.assert_allclose([origin, spacing], [(228, 171, -50), (8, 6, 3)])


def test_each_slice_keeps_its_own_position(tmp_path):
    positions, axes = [[-188.123, -141.5, z] for z in (-0.7, 1.8, 4.3, 19.3)], [1, 0, 0, 0, 0.96, -0.28]
    source = write_slices(signed_slices(positions=positions, ImageOrientationPatient=axes), tmp_path / "in")
    _, _, written = derive(source, tmp_path / "out")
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
    assert derive(write_slices(slices, tmp_path / "in"), tmp_path / "out")[2][0].PatientName == name


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize("write", [write_slices, write_enhanced])
def test_dciodvfy_finds_no_error(tmp_path, write):
    derive(write(signed_slices(), tmp_path / "in"), tmp_path / "out", margin=3)
    for path in ("out/lsr-00002.dcm", "out/generated/lsr-00002.dcm"):
        report = subprocess.run(["dciodvfy", tmp_path / path], capture_output=True, text=True, errors="replace").stderr
        assert "CTImage" in report and "Error" not in report, report
