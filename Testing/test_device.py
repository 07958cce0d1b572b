"""The corrections on a graphics card: a pretend one everywhere, and a real one where there is one."""

from contextlib import nullcontext

import lsr_ct
import numpy as np
import pytest
import torch
from lsr_ct import ConeGeometry, Grid, LsrError, Rays, ScanGeometry, Settings
from lsr_ct.device import choose_device, slices_at_once
from lsr_ct.simulation.phantom import torso
from lsr_ct.simulation.sample import make_sample
from lsr_ct.tomo.geometry import even_angles

GRID = Grid.square(64, 6.0)
FAN = {"source_to_centre_mm": 600, "source_to_detector_mm": 1000}
RAYS = Rays(beam="fan-flat", angles=even_angles(90, 360), bins=48, bin_mm=9.0, **FAN)


def volume(function, **settings):
    return lambda device: function(make_sample(1, 96), Settings(device=device, steps=1, **settings))


def rays(function, geometry, slices):
    """A truncated scan of a torso with metal, in which some views are missing."""

    def correct(device):
        images = (torso(GRID, [100.0] * slices) / 1000 + 1).clip(0).astype(np.float32)
        images[:, 30:32, 36:38] = 15
        sinogram = 0.02 * lsr_ct.make_projector(GRID, RAYS).project(torch.from_numpy(images)).numpy()
        measured = np.broadcast_to((np.arange(90) % 9 > 0)[:, None], sinogram.shape)
        return function(sinogram, geometry, Settings(device=device, metal=True, steps=1), size=64, measured=measured)

    return correct


TASKS = {
    "metal": volume(lsr_ct.correct_metal),
    "truncation": volume(lsr_ct.correct_truncation),
    "classical": volume(lsr_ct.correct_truncation, metal=True, method="nmar"),
    "sinogram": rays(lsr_ct.correct_sinogram, ScanGeometry(RAYS, 3.0, 0.02), 1),
    "cone": rays(lsr_ct.correct_projections, ConeGeometry(rays=RAYS, row_mm=4, slice_mm=3, mu_water_per_mm=0.02), 4),
}


@pytest.mark.parametrize("task", TASKS)
def test_the_card_gives_what_the_cpu_gives(request, device, task):
    on_cpu = TASKS[task]("cpu")
    with request.getfixturevalue("pretend_card") if device == "cpu" else nullcontext():
        on_card = TASKS[task]("cuda")
    assert on_card.record.device == "cuda" and on_card.record.slices and on_card.record.notes == on_cpu.record.notes
    assert abs(on_card.volume.voxels.astype(float) - on_cpu.volume.voxels).mean() < 2


@pytest.mark.parametrize(
    "fault",
    [
        lambda card: card + torch.ones(4),
        lambda card: torch.cat([card[:2].exp(), torch.ones(2)]),
        lambda card: card.numpy(),
        lambda card: torch.ones(4)[card > 0],
        lambda card: torch.nn.Linear(4, 1)(card),
        lambda card: card.long() @ card.long(),
        lambda card: torch.fft.irfft(card * 1j),
    ],
)
def test_the_pretend_card_fails_where_cuda_would(pretend_card, fault):
    with pretend_card:
        card = torch.ones(4, device="cuda")
        assert torch.nn.Linear(4, 1).to("cuda")(card[torch.arange(4)] * torch.tensor(2)).is_cuda
        with pytest.raises(AssertionError):
            fault(card)


@pytest.mark.parametrize(("free_gib", "pixels", "count"), [(80, 512, 32), (2, 512, 10), (2, 1024, 2), (0.1, 512, 1)])
def test_batches_follow_the_free_memory(monkeypatch, free_gib, pixels, count):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (int(free_gib * 2**30), 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    assert slices_at_once(torch.device("cuda"), pixels**2) == count


@pytest.mark.parametrize(("most_slices", "device", "note"), [(1, "cuda", "one at a time"), (0, "cpu", "the CPU")])
def test_auto_retries_smaller_and_then_on_the_cpu(pretend_card, most_slices, device, note):
    voxels = np.rint(torso(GRID, [100.0] * 3)).astype(np.int16)
    voxels[:, 30:32, 36:38] = 3071

    def correct(device):
        settings = Settings(device=device, method="linear", threshold_hu=3000)
        with pretend_card:
            return lsr_ct.correct_metal(voxels, settings, spacing_mm=(6, 6, 3))

    pretend_card.most_slices = most_slices
    result = correct("auto")
    assert result.record.device == device and note in result.record.notes[-1]
    np.testing.assert_allclose(result.volume.voxels, correct("cpu").volume.voxels, atol=1)
    if device == "cpu":
        with pytest.raises(torch.cuda.OutOfMemoryError):
            correct("cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_without_cuda_auto_is_the_cpu_and_cuda_is_an_error():
    assert choose_device("auto").type == "cpu"
    with pytest.raises(LsrError, match="CUDA does not work"):
        choose_device("cuda")
