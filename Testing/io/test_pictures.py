import numpy as np
from file_samples import body
from lsr_ct import Record, Result, Settings, Volume
from lsr_ct.io.pictures import before_and_after


def test_the_sheet_puts_the_scan_where_it_lies_in_an_extended_field():
    scan = Volume(body()[:, ::-1], np.diag([2.0, -2, 3, 1]))
    affine = scan.affine.copy()
    affine[:, 3] = affine @ (-7, -2, 0, 1)
    wider = Volume(np.pad(scan.voxels, [(0, 0), (2, 5), (7, 1)], constant_values=-1000), affine)
    (before, *_, difference), coronal = before_and_after(
        scan, Result(volume=wider, generated=wider, record=Record(settings=Settings()))
    )
    np.testing.assert_array_equal(before.values[5:-2, 7:-1], body()[2])
    assert not difference.values.any()
    np.testing.assert_array_equal(coronal[0].values[:, 7:-1], body()[::-1, 22])
    assert not coronal[-1].values.any()
