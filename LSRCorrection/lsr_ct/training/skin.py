"""Train the skin network: cut whole slices with random fields, and ask how far beyond each the skin lay."""

from __future__ import annotations

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from ..device import mixed_precision
from ..errors import LsrError
from ..prior.model_file import save_weights
from ..prior.skin import FAT, MARGIN_MM, SkinNetwork, sample_radii, spoke_angles, unbroken_mm
from ..record import Progress, silent
from ..tomo.geometry import Grid
from .augmentation import BatchRandom, reseed
from .dataset import SliceStore, build_store
from .muon import Muon
from .scans import find_patients

FORMAT = "lsr-ct-skin"
CANVAS = Grid.square(256, 2.0)
STEPS = 24000
BATCH = 64
RATE = 3e-3
WEIGHT_DECAY = 0.1
WARM_UP_STEPS = 30
MOMENTUM = 0.93
FARTHEST_MM = 220.0  # beyond the edge, that the skin is looked for
OUTER_SAMPLES = 48
DEEPEST_MM = 20.0  # skin farther inside the field counts as this deep
SKIN_POINTS = 64
NARROWEST_RADIUS_MM = 30.0
UNCUT_WEIGHT = 0.15  # of a spoke whose skin lies inside the field


def body_share(image: np.ndarray) -> np.ndarray:
    """Each pixel's share of the patient, lungs included. At 2 mm a couch is too thin to survive the opening."""
    core = ndimage.binary_opening(image > 0.5, iterations=2)
    walls = ndimage.binary_dilation(core, iterations=6, mask=image > 0.5)  # the opening may have broken a chest wall
    core = ndimage.binary_opening(ndimage.binary_fill_holes(walls), iterations=2)
    partial = (image / FAT).clip(0, 1) * ndimage.binary_dilation(core, iterations=2)
    return np.where(ndimage.binary_erosion(core), 1, partial)


@dataclass(frozen=True)
class Cuts:
    """The network's two inputs, and the skin's true distance beyond the edge."""

    samples: Tensor
    edge_mm: Tensor
    skin_mm: Tensor


class Cutter:
    """Draws fields on the slices of a store. Places are complex, right + i down, in mm from the canvas's middle."""

    def __init__(self, store: SliceStore, pixel_mm: float) -> None:
        self._half_mm = store.hu.shape[1] * pixel_mm / 2
        self._planes = torch.empty(len(store.hu), 2, *store.hu.shape[1:], dtype=torch.float16)
        self._skins = torch.zeros(len(store.hu), SKIN_POINTS, dtype=torch.complex64)
        for index, hu in enumerate(store.hu):
            image = (hu / 1000 + 1).clip(0)
            body = body_share(image)
            self._planes[index] = torch.from_numpy(np.stack([image, body]))
            skin = np.argwhere((body > 0.5) & ~ndimage.binary_erosion(body > 0.5))
            if len(skin):
                points = skin[np.linspace(0, len(skin) - 1, SKIN_POINTS).astype(int)]
                self._skins[index] = torch.from_numpy(((points + 0.5) * pixel_mm - self._half_mm) @ [1j, 1])

    def cut(self, indices: Tensor) -> Cuts:
        """Pose, stretch and bend each slice, and cut it with a circle or a rectangle."""
        skins = self._skins[indices][:, None]
        chance = BatchRandom(indices)
        middle = skins.mean(-1, keepdim=True)
        size_mm = (skins - middle).abs().amax(-1, keepdim=True).clamp(min=NARROWEST_RADIUS_MM)
        spread = size_mm * torch.where(chance.happens(0.75), 0.09, 0.3)
        centre = middle + spread * torch.complex(chance.normal(1), chance.normal(1))
        reach_mm = (skins - centre).abs().amax(-1, keepdim=True)
        share = torch.where(chance.happens(0.6), chance.uniform(0.7, 0.96), chance.uniform(0.35, 0.8))
        zoom = chance.log_uniform(0.8, 1.35)
        edge_mm = (share * reach_mm * zoom).clamp(min=NARROWEST_RADIUS_MM) * _shapes(chance)

        inner_mm = sample_radii(edge_mm[..., 0])
        place = torch.linspace(0, 1, OUTER_SAMPLES)
        outer_mm = edge_mm - MARGIN_MM + FARTHEST_MM * (0.3 * place + 0.7 * place**3)
        spokes = -1j * torch.exp(1j * spoke_angles())[:, None]
        bent = _bent(torch.cat([inner_mm, outer_mm], -1) / (zoom * size_mm) * spokes, chance)
        places = torch.view_as_real((centre + size_mm * bent) / self._half_mm)
        image, body = functional.grid_sample(self._planes[indices].float(), places, align_corners=False).unbind(1)
        inner = inner_mm.shape[-1]
        skin_mm = unbroken_mm(body[..., inner:], outer_mm) - MARGIN_MM
        skin_mm -= unbroken_mm(1 - body[..., :inner], inner_mm).clamp(max=DEEPEST_MM)
        return Cuts(_shaded(image[..., :inner], chance), edge_mm[..., 0], skin_mm)


def _shapes(chance: BatchRandom) -> Tensor:
    """`[slice, spoke, 1]`: the edge's distance for fields of unit radius. One in eight is a rectangle."""
    angles = spoke_angles()[:, None]
    aspect = chance.log_uniform(0.85, 1.2)
    rectangle = 0.9 / torch.maximum(angles.cos().abs() * aspect, angles.sin().abs() / aspect)
    return torch.where(chance.happens(1 / 8), rectangle, 1)


def _bent(places: Tensor, chance: BatchRandom) -> Tensor:
    """Turn, mirror, stretch and bend places that are given in units of the patient's radius."""

    def normal(spread: float) -> Tensor:
        return torch.complex(chance.normal(spread), chance.normal(spread))

    turn = torch.where(chance.happens(0.12), chance.uniform(0, 2 * torch.pi), chance.normal(0.06))
    places = torch.where(chance.happens(0.5), -places.conj(), places) * torch.exp(1j * turn)
    x = places.real.clamp(-1.3, 1.3)
    y = places.imag.clamp(-1.3, 1.3)
    # A real patient varies symmetrically for the most part, and lies on a couch that stays level.
    right = x * (chance.normal(0.06) + y * chance.normal(0.07) + x * x * chance.normal(0.03))
    down = y * (chance.normal(0.06) + y * chance.normal(0.05) + x * x * chance.normal(0.06))
    return places + torch.complex(right, down) + normal(0.015) * x * y + normal(0.015) * x * x


def _shaded(samples: Tensor, chance: BatchRandom) -> Tensor:
    """Vary the grey scale and the contrast, and add noise and what a removed bias may leave."""
    samples = samples + (samples - 1.06).clamp(min=0) * chance.uniform(-0.3, 0.5)
    fault = torch.where(chance.happens(0.3), 1.0, 0.15)
    wave = torch.cos(2 * spoke_angles()[:, None] + chance.uniform(0, 2 * torch.pi))
    samples = samples * (1 + fault * chance.normal(0.05)) + fault * (chance.normal(0.015) + chance.normal(0.02) * wave)
    return samples + chance.uniform(0, 0.015) * torch.randn_like(samples)


def loss(network: SkinNetwork, cuts: Cuts) -> Tensor:
    """The outline's absolute error, in which hopeless spokes count less, and Laplace's likelihood of that error."""
    with mixed_precision(cuts.samples.device):
        skin_mm, expected_mm = network(cuts.samples, cuts.edge_mm)
    error_mm = (skin_mm - cuts.skin_mm).abs()
    weight = torch.where(cuts.skin_mm > -MARGIN_MM, 1, UNCUT_WEIGHT)
    outline = error_mm / (expected_mm.detach() + 1).sqrt()
    return (weight * (outline + 0.2 * (error_mm.detach() / expected_mm + expected_mm.log()))).mean()


def train_skin_file(scans: Path, path: Path, progress: Progress, *, steps: int = STEPS, seed: int = 0) -> list[str]:
    """Train on a folder with a sub-folder of whole scans for each patient. Returns notes on what was left out."""
    if steps < 1 or seed < 0:
        raise LsrError("The steps must be above zero, and the seed zero or more. Correct them.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        build_store(Path(folder), find_patients(scans), CANVAS, silent)
        store = SliceStore(Path(folder))
        network = train_skin(store, CANVAS.pixel_mm[0], steps, seed, progress)
    facts = {"steps": steps, "seed": seed, "slices": len(store.small)}
    save_weights(network, path, {"format": FORMAT, "version": "1", "training": json.dumps(facts)})
    return store.notes


def train_skin(store: SliceStore, pixel_mm: float, steps: int, seed: int, progress: Progress) -> SkinNetwork:
    """A network trained on all of a store's slices, on the CPU."""
    reseed(seed)
    cutter = Cutter(store, pixel_mm)
    network = SkinNetwork()
    odds = torch.from_numpy(store.odds)
    optimiser = Muon(network, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY, adam_share=1 / 3)
    for step in range(steps):
        rate = RATE * min((step + 1) / WARM_UP_STEPS, 1 - step / steps)
        network.zero_grad()
        loss(network, cutter.cut(torch.multinomial(odds, BATCH, replacement=True))).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step(rate)
        progress(step + 1, steps)
    return network
