import numpy as np
import pytest
import torch
from lsr_ct import Rays
from lsr_ct.tomo.completion import Completion
from lsr_ct.tomo.geometry import even_angles


@pytest.mark.parametrize(("views", "arc", "full"), [(120, 120, 180), (30, 180, 180), (400, 180, 400)])
def test_completion_adds_the_missing_views_and_bins(views, arc, full):
    scanned = Rays(angles=even_angles(views, arc), bins=50, bin_mm=2.0)
    completion = Completion(scanned, 100, np.radians(1))
    assert len(completion.rays.angles) == full
    assert completion.rays.distances_mm.min() <= -100 and completion.rays.distances_mm.max() >= 100
    places = torch.tensor(completion.rays.distances_mm).expand(1, full, -1)
    np.testing.assert_allclose(completion.scanned(places)[0, 0], scanned.distances_mm)
