import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lsr_ct.simulation.artifacts import TISSUE_GRID, ArtifactScanner, Protocol
from lsr_ct.simulation.exposure import Exposure
from lsr_ct.simulation.hardware import USUAL_IMPLANTS, Part, Surgeon, rod
from lsr_ct.simulation.implants import chords, metal_share
from lsr_ct.simulation.phantom import torso
from lsr_ct.tomo.geometry import Grid

HU = torso(Grid.square(192, 2.0), [100], noise_hu=8)


@given(st.floats(-30, 30), st.floats(-30, 30), st.floats(1, 12), st.booleans())
def test_the_chords_of_every_view_add_up_to_the_area(right, down, width, clockwise):
    outline = rod([0.5 + 40j, complex(right, down)], width)
    area = abs((outline.conj() * np.roll(outline, -1)).imag.sum()) / 2
    angles = torch.linspace(0, np.pi, 7, dtype=torch.float64)
    lengths = chords([Part(outline[:: 1 - 2 * clockwise], "steel", 0.5)], angles, 2400, 0.05)
    assert (0.05 * lengths.sum(1)).tolist() == pytest.approx([area / 2] * 7, rel=0.05)


def test_an_implant_is_reconstructed_where_it_is_drawn():
    grid, parts = Grid.square(96, 1.0), [Part(rod([10 - 20j, 25 - 12j], 6), "aluminium")]
    air, protocol = torch.zeros(1, *TISSUE_GRID.shape), Protocol(exposure=Exposure())
    image = ArtifactScanner(grid, 150).artifacts(air, parts, protocol, np.random.default_rng(0))[0]
    share = metal_share(parts, grid)
    assert 2.8 < image[share == 1].median() < 4.2
    assert torch.corrcoef(torch.stack([image.flatten(), share.flatten()]))[0, 1] > 0.98


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_every_kind_of_implant_lands_at_the_patient(seed):
    surgeon = Surgeon(HU[0], 2.0, np.random.default_rng(seed))
    for kind in {kind: None for chances in USUAL_IMPLANTS.values() for kind in chances}:
        corners = np.concatenate([part.outline for part in kind(surgeon)])
        assert abs(corners).max() < 280
