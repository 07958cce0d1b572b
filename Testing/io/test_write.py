import numpy as np
import pytest
from file_samples import OBLIQUE, TILTED, body
from lsr_ct.errors import LsrError
from lsr_ct.io.read import read_volume
from lsr_ct.io.write import write_volume
from lsr_ct.volume.volume import Volume


@pytest.mark.parametrize("name", ["é ü.nrrd", "a.nii", "a.b.nii.gz", "a.mha", "A.NRRD", "A.NII.GZ"])
@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.float32])
def test_round_trip(tmp_path, name, dtype):
    volume = Volume(body()[:, :30].astype(dtype), OBLIQUE)
    write_volume(volume, tmp_path / name)
    back = read_volume(tmp_path / name)
    assert back.voxels.dtype == dtype and [path.name for path in tmp_path.iterdir()] == [name]
    np.testing.assert_array_equal(back.voxels, volume.voxels)
    np.testing.assert_allclose(back.affine, OBLIQUE, atol=1e-5)


def test_a_tilted_gantry_is_kept_or_refused(tmp_path):
    for name in ("a.nrrd", "a.mha"):
        write_volume(Volume(body(), TILTED), tmp_path / name)
        np.testing.assert_allclose(read_volume(tmp_path / name).affine, TILTED, atol=1e-9)
    with pytest.raises(LsrError, match="tilted gantry"):
        write_volume(Volume(body(), TILTED), tmp_path / "a.nii")


@pytest.mark.parametrize("name", ["a.nrrd", "a.nii", "a.nii.gz", "a.mha"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("missing", [5, 9000])
def test_a_full_disk_keeps_the_old_file(tmp_path, name, compress, missing):
    resource = pytest.importorskip("resource")
    write_volume(Volume(body(), OBLIQUE), path := tmp_path / name, compress)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(LsrError, match="Cannot write"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - missing, limits[1]))
            write_volume(Volume(body(), OBLIQUE), path, compress)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before
