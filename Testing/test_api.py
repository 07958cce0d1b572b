import os
import sys
from pathlib import Path

import lsr_ct
import numpy as np
import pytest
import SimpleITK as sitk
from file_samples import body, slices_of, write_slices
from lsr_ct import LsrError, Rays, ScanGeometry, Settings, Volume
from lsr_ct import correct_metal as metal
from lsr_ct import correct_projections as projections
from lsr_ct import correct_sinogram as sinogram
from lsr_ct import correct_truncation as truncation

HU = body(metal=True)
SCAN = Volume.from_array(HU, (8, 8, 3))
RAYS, GEOMETRY = np.zeros((1, 20, 16), np.float32), ScanGeometry(Rays.parallel(20, 16, 8.0), 2.0, 0.02)
QUICK = Settings(method="linear", device="cpu")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_from_dicom_to_dicom():
    scan = lsr_ct.read(write_slices(slices_of(HU), Path("in")), series=2)
    result = metal(scan, Settings(method="linear", threshold_hu=2000))
    lsr_ct.write(result, "out", source=scan)
    np.testing.assert_array_equal(lsr_ct.read("out").voxels, result.volume.voxels)
    for path, source, cause in (("out", scan, "earlier result"), ("in/x", scan, "overlaps"), ("x", None, "from DICOM")):
        with pytest.raises(LsrError, match=cause):
            lsr_ct.write(result, path, source=source)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has lists of access in place of modes")
def test_results_get_the_permissions_of_any_new_file(monkeypatch):
    modes, mkdir = [], os.mkdir
    scan = lsr_ct.read(write_slices(slices_of(body()), Path("in")))
    monkeypatch.setattr(os, "mkdir", lambda path, mode=0o777: (modes.append(mode), mkdir(path, mode)))
    lsr_ct.write(metal(scan), "out", source=scan)
    assert set(modes) == {0o777}  # On Windows any other mode limits all that is made inside to its owner.
    assert os.stat("out/lsr-00001.dcm").st_mode == os.stat("in/IM000").st_mode


def test_a_mask_image_is_placed_by_its_geometry():
    marked = np.zeros(HU.shape, np.uint8)
    marked[3, 20:23, 10:13] = 1
    image = Volume(marked, SCAN.affine).to_image()
    expected = metal(SCAN, QUICK, mask=marked).volume.voxels
    assert (expected != HU).any()
    for mask in (image[::-1, :, ::-1], image[5:20, 15:30, 2:]):
        np.testing.assert_array_equal(metal(SCAN.to_image(), QUICK, mask=mask).volume.voxels, expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: metal("scan.nrrd"), "scan is of type str"),
        (lambda: metal(HU), "Give spacing_mm"),
        (lambda: metal(HU, spacing_mm=1), "Give spacing_mm"),
        (lambda: metal(HU, spacing_mm=(1, -1, 1)), "Give spacing_mm"),
        (lambda: metal(HU, spacing_mm="abc"), "Give spacing_mm"),
        (lambda: metal(HU[0, 0], spacing_mm=(1, 1, 1)), "1 dimensions"),
        (lambda: metal(HU.astype(str), spacing_mm=(1, 1, 1)), "not grey values"),
        (lambda: metal(sitk.Image([4] * 4, sitk.sitkInt16)), "4 dimensions"),
        (lambda: metal(Volume(HU, None)), "4 x 4"),
        (lambda: metal(SCAN, {"method": "nmar"}), "settings is of type dict"),
        (lambda: metal(SCAN, progress=True), "progress is of type bool"),
        (lambda: metal(SCAN, mask="mask.nrrd"), "mask is of type str"),
        (lambda: metal(SCAN, mask=HU[:2]), "has the shape"),
        (lambda: metal(SCAN, mask=HU), "no label map"),
        (lambda: metal(SCAN, mask=sitk.GetImageFromArray(abs(HU))), "does not say where"),
        (lambda: metal(SCAN, Settings(threshold_hu=2000), mask=HU > 0), "both say"),
        (lambda: metal(SCAN, Settings(fov_mm=400)), "fov_mm does not apply"),
        (lambda: metal(SCAN, Settings(inside="keep")), "inside does not apply"),
        (lambda: metal(SCAN, Settings(filter="hann")), "filter does not apply"),
        (lambda: truncation(SCAN, Settings(threshold_hu=2000)), "threshold_hu does not apply"),
        (lambda: truncation(SCAN, mask=HU > 0), "metal is not being corrected"),
        (lambda: truncation(SCAN, reference=HU), "reference is of type ndarray"),
        (lambda: sinogram(RAYS.tolist(), GEOMETRY), "sinogram is of type list"),
        (lambda: sinogram(RAYS, "geometry.json"), "geometry is of type str"),
        (lambda: sinogram(RAYS, GEOMETRY, size=32.0), "size is of type float"),
        (lambda: sinogram(RAYS, GEOMETRY, Settings(size=64), size=32), "Give one of them"),
        (lambda: sinogram(RAYS, GEOMETRY, Settings(slices=(0, 0))), "slices does not apply"),
        (lambda: sinogram(RAYS, GEOMETRY, Settings(air=0, water=1)), "air does not apply"),
        (lambda: sinogram(RAYS[0, 0], GEOMETRY), "shape"),
        (lambda: sinogram(RAYS, GEOMETRY, measured=np.ones(7, bool)), "shape"),
        (lambda: projections(RAYS, GEOMETRY), "Give a ConeGeometry"),
        (lambda: lsr_ct.read(None), "path is of type NoneType"),
        (lambda: lsr_ct.read([]), "empty"),
        (lambda: lsr_ct.read(".", phase="first"), "phase is of type str"),
        (lambda: lsr_ct.write(HU, "a.nrrd"), "result is of type ndarray"),
    ],
)
def test_a_wrong_argument_is_named(call, cause):
    with pytest.raises(LsrError, match=cause):
        call()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows fails the allocation itself")
def test_a_result_that_cannot_fit_into_memory_is_refused_before_the_work():
    with pytest.raises(LsrError, match="GiB of memory"):
        sinogram(np.broadcast_to(RAYS[:1], (10**6, *RAYS.shape[1:])), GEOMETRY, size=4096)
