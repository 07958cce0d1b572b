"""Extending a field from an earlier scan of the patient."""

from functools import cache

import numpy as np
import pytest
import SimpleITK as sitk
from engine_scenes import GRID, stored, truncated
from lsr_ct import LsrError, Settings, Volume, correct_truncation
from lsr_ct.simulation.phantom import torso
from lsr_ct.volume.volume import COPIED

DISTANCE = GRID.distance_mm()
OUTSIDE = (DISTANCE > 112) & (DISTANCE < 190)
WHOLE = Settings(fov_mm=400)
TODAY = slice(14, 26)


@cache
def patient(seed=0, first_mm=60):
    return (torso(GRID, first_mm + 3.0 * np.arange(36), seed=seed, noise_hu=5) / 1000 + 1).clip(0)


def planning_scan(images):
    """The images from another day: turned, on a coarser grid, stored otherwise and in another frame of reference."""
    image = stored(images).to_image()
    turn = sitk.Euler3DTransform((0, 0, 54), 0.02, -0.015, 0.07, (9, -6, 0))
    image = sitk.Resample(
        image,
        (176, 170, 42),
        turn,
        sitk.sitkLinear,
        (-220, -210, 1),
        (2.5, 2.5, 2.5),
        useNearestNeighborExtrapolator=True,
    )
    image.SetOrigin(np.add(image.GetOrigin(), (300, -150, 900)))
    return sitk.DICOMOrient(image, "RAI")


def errors(result, images):
    error = abs(result.volume.voxels.clip(-1000) - stored(images).voxels)
    return error[:, DISTANCE < 105].mean(), error[:, OUTSIDE].mean()


def test_the_outside_is_copied_whatever_the_grid_and_frame_and_the_inside_is_kept():
    today = patient()[TODAY]
    result = correct_truncation(truncated(today, 110, None), WHOLE, reference=planning_scan(patient()))
    inside, outside = errors(result, today)
    assert inside == 0 and outside < 25
    assert (result.generated.voxels[:, OUTSIDE] == COPIED).all() and not result.generated.voxels[
        :, DISTANCE < 109
    ].any()
    assert {entry.method for entry in result.record.slices} == {"reference"} and result.record.model_sha256 is None


def test_the_reference_removes_cupping_and_the_prior_fills_what_it_lacks():
    today = patient()[TODAY]
    scan = truncated(today, 110, 1e-3)
    result = correct_truncation(scan, WHOLE, reference=stored(patient()[:22]))
    assert errors(result, today)[0] < 15
    assert result.generated.voxels[[0, 7, 11], 96, 30].tolist() == [COPIED, COPIED, 100]
    assert [result.record.slices[index].method for index in (0, 11)] == ["reference", "lsr"]
    assert (result.volume.voxels[:, 96, 35] > -300).all()


def test_where_the_reference_is_cut_too_the_rest_is_marked_as_generated():
    today = patient()[16:18]
    result = correct_truncation(truncated(today, 100, None), WHOLE, reference=truncated(today, 135, None))
    assert (result.generated.voxels[:, (DISTANCE > 103) & (DISTANCE < 130)] == COPIED).all()
    assert (result.generated.voxels[:, 96, 28] == 100).all() and (result.volume.voxels[:, 96, 28] > -300).all()


def test_another_region_is_refused():
    with pytest.raises(LsrError, match="does not fit this scan"):
        correct_truncation(truncated(patient()[:4], 110, None), WHOLE, reference=stored(patient(1, 300)[:10]))


@pytest.mark.parametrize("value", [0, 1024])
def test_a_reference_that_is_no_ct_is_refused_by_name(value):
    wrong = Volume.from_array(abs(stored(patient()[:2]).voxels) * (value > 0) + value, (2.2, 2.2, 3))
    with pytest.raises(LsrError, match="The reference"):
        correct_truncation(truncated(patient()[:2], 110, None), WHOLE, reference=wrong)
