import numpy as np
import pytest
from engine_scenes import GRID, anatomy, ellipses, shared, stored, truncated, with_metal
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct import Grid, Settings, correct_metal
from lsr_ct.metal.masks import without_streaks
from lsr_ct.metal.segmentation import MetalFinder
from lsr_ct.simulation.phantom import torso
from lsr_ct.volume.stack import Stack
from scipy import ndimage

ROD = ellipses(GRID, [(20, -40, 9, 9, 1)]) > 0.5
FINE = Grid.square(384, 1.0)


def finder(volume, *arguments):
    return MetalFinder(Stack(volume, Settings(air=-1000, water=0)), *arguments)


@pytest.mark.parametrize("ceiling", [2047, 2976, 3071, 30000])
def test_metal_is_found_wherever_the_scale_ends(ceiling):
    found = finder(stored(np.where(ROD & [[[True]], [[False]]], 9, anatomy()), ceiling=ceiling))
    assert found.slices(range(2)) == [0]
    assert (found.mask(0) == ROD).mean() > 0.9999


@pytest.mark.parametrize("ceiling", [2047, 2976])
def test_neither_smoothing_nor_a_stray_voxel_hides_the_metal(ceiling):
    volume = stored(np.where(ROD, 9, anatomy()), ceiling=ceiling)
    volume.voxels[:] = ndimage.gaussian_filter(volume.voxels.astype(float), (0, 1, 1))
    volume.voxels[0, 70, 90] = 3071
    assert finder(volume).mask(1)[ndimage.binary_erosion(ROD, iterations=2)].all()


def test_enamel_and_streaks_are_not_metal_but_a_lone_clip_is():
    image = np.where(ROD, 9, anatomy()[:1])
    image[0, 114, 105:135] = 5
    image[0, 60:64, 60:64] = 3.9 + 0.001 * np.arange(16).reshape(4, 4)
    image[0, 80, 120:123] = 9
    mask = finder(stored(image)).mask(0)
    assert mask[114, 105] and mask[80, 120:123].all()
    assert not mask[114, 112:135].any() and not mask[60:64, 60:64].any()
    assert finder(stored(image), 2500).mask(0)[60:64, 60:64].all()


@given(st.floats(5, 20), st.floats(1.2, 4))
def test_a_thin_ring_stays_whole(radius, width):
    ring = abs(Grid.square(50, 1.0).distance_mm() - radius) < width / 2
    assert (without_streaks(ring) == ring).all()


def test_a_saturated_rim_is_not_metal():
    volume = truncated(anatomy(), 80, None)
    volume.voxels[:, (GRID.distance_mm() > 76) & (GRID.distance_mm() <= 80)] = 3071
    assert finder(volume).slices(range(2)) == []


@pytest.mark.parametrize("kind", ["sharp kernel", "short scale"])
def test_bone_at_the_end_of_the_scale_keeps_its_values(kind):
    hu = torso(FINE, [100], noise_hu=10)
    if kind == "sharp kernel":
        hu = (hu + 12 * (hu - ndimage.gaussian_filter(hu, (0, 1, 1)))).clip(-1024, 3071)
    else:
        hu = (hu + 2 * (hu - 100).clip(0)).clip(max=2000)
    hu = np.rint(hu).astype(np.int16)
    assert (hu == hu.max()).sum() > 10
    result = correct_metal(hu, spacing_mm=(1, 1, 3))
    assert (result.volume.voxels == hu).all() and not result.metal.voxels.any()
    assert "looks like bone" in result.record.summary()


def test_the_slice_in_which_an_implant_ends_counts_if_it_is_streaked():
    rods = [(-22, -55, 5, 5, 25), (22, -55, 5, 5, 25)]
    full, clean = with_metal(anatomy()[:1], rods)[0][0], anatomy()[0]
    metal = ellipses(GRID, rods) > 5
    streaked, calm = np.where(metal, 3, np.minimum(full, 3)), np.where(metal, 3, clean)
    assert finder(stored(np.stack([clean, streaked, full, calm, clean]))).slices(range(5)) == [1, 2]


def test_the_real_spine_has_metal_in_64_slices():
    assert finder(shared("real/spine-hardware.nrrd")).slices(range(99)) == list(range(64))


@pytest.mark.parametrize(("beside_hu", "widened"), [(-300, True), (-1024, False)])
def test_the_dim_part_of_light_metal_joins_the_mask_and_glow_does_not(beside_hu, widened):
    volume = stored(anatomy()[:1])
    volume.voxels[0, 100:103, 90:99] = [beside_hu] * 2 + [3071] * 4 + [2200] * 3
    assert finder(volume).mask(0)[100:103, 92:99].mean() == pytest.approx(1 if widened else 4 / 7)
