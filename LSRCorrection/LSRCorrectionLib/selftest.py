"""The check behind Reload and Test. It needs no download and leaves the user's scene as it found it."""

from __future__ import annotations

import unittest
from typing import Any

import numpy as np

from . import nodes, output, packages

SLICE = 2


def check_sample(test: unittest.TestCase, logic: Any) -> None:
    if absent := packages.missing():
        test.skipTest(f"Missing packages: {', '.join(absent)}. Press Apply once to install them.")
    source, result = logic.loadSample(), None
    try:
        before = nodes.voxels_of(source).copy()
        result = logic.correctTruncation(source, fovMm=420, alsoMetal=True, slices=(SLICE, SLICE))
        after, record = nodes.voxels_of(result), logic.getRecord(result)
        test.assertTrue(np.array_equal(nodes.voxels_of(source), before), "the input was changed")
        test.assertEqual({entry.task for entry in record.slices}, {"metal", "truncation"})
        test.assertGreater(after[SLICE].max(), 2500, "the implant was not put back")
        tissue_before, tissue_after = (int((voxels[SLICE] > -300).sum()) for voxels in (before, after))
        test.assertGreater(tissue_after, 1.05 * tissue_before, "no anatomy was added outside the field")
        test.assertIsNotNone(result.GetNodeReference(output.REGION_ROLE))
    finally:
        for node in (result and result.GetNodeReference(output.REGION_ROLE), result, source):
            nodes.remove(node)
