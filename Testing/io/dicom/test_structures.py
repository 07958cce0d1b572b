import shutil
import subprocess

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from file_samples import body, slices_of, write_slices
from hypothesis import given
from hypothesis.extra.numpy import arrays
from lsr_ct import LsrError, Record, Result, Settings, Volume, read, write
from lsr_ct.cli.main import main
from lsr_ct.errors import StructureChoiceError
from lsr_ct.io.dicom.contours import enclosed, outlines
from lsr_ct.io.read import read_mask
from lsr_ct.volume.volume import COPIED
from matplotlib.path import Path as Polygon

HU = body()
PATIENT = HU > -500
RING = np.zeros(HU.shape, bool)
RING[1:3, 18:27, 12:22] = True
RING[1:3, 21:24, 15:18] = False
RIGHT, LEFT = np.arange(48) < 10, np.arange(48) > 37
EXPECTED = {"LSR Body": PATIENT, "LSR Implant": RING, "LSR Generated": PATIENT & RIGHT, "LSR Copied": PATIENT & LEFT}


def export(folder, **attributes):
    """A patient with gas inside and a couch beneath, a ring of metal, and one side generated and the other copied."""
    hu = HU.copy()
    hu[:, 15:18, 25:30] = -1000
    hu[:, 43, 5:43] = 200
    scan = read(write_slices(slices_of(hu, **{"PixelSpacing": [1.5, 2], **attributes}), folder / "in"))
    shares = np.broadcast_to(100 * RIGHT + COPIED * LEFT, HU.shape).astype(np.uint8)
    generated, metal = (Volume(part, scan.affine, scan.slice_shifts) for part in (shares, RING.astype(np.uint8)))
    record = Record(settings=Settings(metal=True, truncation=True))
    write(Result(volume=scan, generated=generated, metal=metal, record=record), folder / "out", source=scan)
    return scan, folder / "out/structures/lsr-structures.dcm"


@given(arrays(bool, (9, 11), fill=None) | arrays(bool, (9, 11)))
def test_outlines_enclose_exactly_their_mask(mask):
    polygons = outlines(mask)
    np.testing.assert_array_equal(enclosed(polygons, mask.shape), mask)
    centres = np.indices(mask.shape)[::-1].reshape(2, -1).T + 0.01  # beside the channel of a keyhole, not on it
    added = sum((Polygon(polygon).contains_points(centres) for polygon in polygons), np.zeros(mask.size))
    np.testing.assert_array_equal(added.reshape(mask.shape), mask)


def test_the_set_refers_to_the_new_series(tmp_path):
    structures = pydicom.dcmread(export(tmp_path)[1])
    images = {image.SOPInstanceUID: image for image in map(pydicom.dcmread, (tmp_path / "out").glob("*.dcm"))}
    (frame,) = structures.ReferencedFrameOfReferenceSequence
    series = frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence[0]
    assert {image.ReferencedSOPInstanceUID for image in series.ContourImageSequence} == set(images)
    assert [roi.ROIName for roi in structures.StructureSetROISequence] == list(EXPECTED)
    for contour in (contour for roi in structures.ROIContourSequence for contour in roi.ContourSequence):
        image = images[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        assert set(contour.ContourData[2::3]) == {image.ImagePositionPatient[2]}
        assert (image.SeriesInstanceUID, image.FrameOfReferenceUID) == (
            series.SeriesInstanceUID,
            frame.FrameOfReferenceUID,
        )
        assert (image.StudyInstanceUID, image.PatientName) == (structures.StudyInstanceUID, structures.PatientName)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"ImageOrientationPatient": [-1, 0, 0, 0, 1, 0]},
        {"ImageOrientationPatient": [1, 0, 0, 0, 0.96, -0.28], "positions": [(-9, 4, z) for z in (0, 2.5, 5, 10)]},
    ],
    ids=["plain", "feet first", "tilted and uneven"],
)
def test_each_structure_reads_back_as_a_mask(tmp_path, attributes):
    scan, path = export(tmp_path, **attributes)
    order = -1 if attributes.get("ImageOrientationPatient", [1])[0] < 0 else 1
    for name, expected in EXPECTED.items():
        wrong = read_mask(path, scan, name.upper()) != expected[::order]
        assert wrong.sum() <= (name != "LSR Implant") * 0.01 * expected.sum()


@pytest.mark.skipif(not shutil.which("plastimatch"), reason="needs plastimatch")
def test_plastimatch_reads_the_same_structures(tmp_path):
    scan, path = export(tmp_path)
    command = ["plastimatch", "convert", "--input", path, "--referenced-ct", tmp_path / "out"]
    subprocess.run([*command, "--output-prefix", tmp_path / "masks"], check=True, capture_output=True)
    for name in EXPECTED:
        theirs = sitk.GetArrayFromImage(sitk.ReadImage(str(tmp_path / f"masks/{name}.mha")))
        np.testing.assert_array_equal(theirs > 0, read_mask(path, scan, name))


def test_a_set_fits_other_grids_of_the_same_scan(tmp_path):
    scan, path = export(tmp_path)
    thin = Volume(
        np.zeros((12, 48, 48)), scan.affine @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1 / 3, -1 / 3], [0, 0, 0, 1]]
    )
    np.testing.assert_array_equal(read_mask(path, thin, "LSR Implant"), RING.repeat(3, 0))
    turned = Volume(scan.voxels.transpose(2, 0, 1), scan.affine[:, [1, 2, 0, 3]])
    np.testing.assert_array_equal(read_mask(path, turned, "LSR Implant"), RING.transpose(2, 0, 1))


def test_refusals(tmp_path):
    scan, path = export(tmp_path)
    for name, cause in ((None, "4 structures: 'LSR Body', "), ("hip", "no structure 'hip'")):
        with pytest.raises(StructureChoiceError, match=cause):
            read_mask(path, scan, name)
    other = read(write_slices(slices_of(HU, FrameOfReferenceUID="2.25.99"), tmp_path / "other"))
    away = Volume(scan.voxels, scan.affine + np.outer([0, 0, 90, 0], [0, 0, 0, 1]))
    oblique = Volume(scan.voxels, [[1, 0, 0, 0], [0, 0.8, -0.6, 0], [0, 0.6, 0.8, 0], [0, 0, 0, 1]] @ scan.affine)
    for volume, cause in ((other, "another frame of reference"), (away, "outside the scan"), (oblique, "at an angle")):
        with pytest.raises(LsrError, match=cause):
            read_mask(path, volume, "LSR Implant")
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(LsrError, match="incomplete"):
        read_mask(path, scan, "LSR Implant")


def test_the_command_corrects_the_slices_of_a_structure(tmp_path):
    scan, path = export(tmp_path, PixelSpacing=[8, 8])
    words = ["metal", tmp_path / "in", tmp_path / "a.nrrd", "--mask", path, "--structure", "LSR Implant"]
    assert main([*map(str, words), "--method", "linear"]) == 0
    assert (read(tmp_path / "a.nrrd").voxels != scan.voxels).any((1, 2)).tolist() == [False, True, True, False]
