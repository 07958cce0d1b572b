import numpy as np
import pytest
import SimpleITK as sitk
from file_samples import body
from lsr_ct.errors import LsrError
from lsr_ct.io.read import read_volume
from PIL import Image


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.float32])
def test_a_tiff_stack_as_one_file_and_as_a_folder(tmp_path, dtype):
    voxels = (body(11)[:, :30] + 1024 * (dtype is np.uint16)).astype(dtype)
    sitk.WriteImage(sitk.GetImageFromArray(voxels), str(tmp_path / "stack.tif"), useCompression=True)
    (folder := tmp_path / "slices").mkdir()
    for number, values in enumerate(voxels, 1):
        sitk.WriteImage(sitk.GetImageFromArray(values), str(folder / f"scan2_rec{number}.tiff"))
    (folder / "scan2.log").write_text("log")
    for path in (tmp_path / "stack.tif", folder):
        volume = read_volume(path, spacing_mm=(1, 2, 3))
        assert volume.voxels.dtype == dtype and volume.spacing.tolist() == [1, 2, 3]
        np.testing.assert_array_equal(volume.voxels, voxels)
        with pytest.raises(LsrError, match="does not tell its voxel size"):
            read_volume(path)
    (folder / "scan2_rec5.tiff").rename(folder / "preview.tif")
    with pytest.raises(LsrError, match=r"preview\.tif is not named like"):
        read_volume(folder, spacing_mm=(1, 2, 3))
    (folder / "preview.tif").unlink()
    with pytest.raises(LsrError, match=r"missing after .*rec4"):
        read_volume(folder, spacing_mm=(1, 2, 3))
    whole = (tmp_path / "stack.tif").read_bytes()
    for kept in range(0, len(whole) - 200, len(whole) // 23):
        (tmp_path / "stack.tif").write_bytes(whole[:kept])
        with pytest.raises(LsrError, match="damaged"):
            read_volume(tmp_path / "stack.tif", spacing_mm=(1, 2, 3))


def test_imagej_stacks(tmp_path):
    first, *others = (Image.fromarray((values.astype(int) + 32768).astype(np.uint16)) for values in body())

    def saved(description):
        first.save(tmp_path / "a.tif", save_all=True, append_images=others, description=f"ImageJ=1.54\n{description}")
        return read_volume(tmp_path / "a.tif", spacing_mm=(1, 1, 1))

    np.testing.assert_array_equal(saved("images=4\ncf=0\nc0=-32768.0\nc1=1.0\n").voxels, body())
    for description, cause in (("images=9", "only some"), ("images=4\nchannels=2\nslices=2", "several channels")):
        with pytest.raises(LsrError, match=cause):
            saved(description)
