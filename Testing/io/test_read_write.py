import gzip
import locale
import os
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from file_samples import body, volume_file
from lsr_ct.errors import LsrError
from lsr_ct.io.itk_files import unicode_paths
from lsr_ct.io.read import read_mask, read_volume
from lsr_ct.io.write import write_volume
from lsr_ct.volume.volume import Volume, check_shape
from PIL import Image

OBLIQUE = np.array([[0.6, -1.6, 0, 10], [0.8, 1.2, 0, -20], [0, 0, -3, 30], [0, 0, 0, 1]])
TILTED = np.array([[1, 0, 0, 10], [0, 0.96, 0, -20], [0, -0.28, 3, 30], [0, 0, 0, 1]])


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


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mhd"])
@pytest.mark.parametrize("shape", [(48, 48), (1, 48, 48), (1, 1, 48, 48)])
def test_a_single_slice(tmp_path, name, shape):
    sitk.WriteImage(sitk.GetImageFromArray(body(1).reshape(shape), isVector=False), str(tmp_path / name))
    np.testing.assert_array_equal(read_volume(tmp_path / name).voxels, body(1))


@pytest.mark.parametrize("name", ["a.nrrd", "a.nii", "a.nii.gz", "a.mha"])
@pytest.mark.parametrize(
    ("voxels", "vector", "cause"),
    [
        (np.where(body() > 600, np.nan, body()), False, "NaN"),
        (np.stack([body()] * 2), False, "4 dimensions"),
        (np.stack([body()] * 3, -1).astype(np.uint8), True, "colour"),
        (np.zeros((1, 1, 1), np.int16), False, "empty"),
    ],
)
def test_what_is_no_grey_volume_is_refused(tmp_path, name, voxels, vector, cause):
    sitk.WriteImage(sitk.GetImageFromArray(voxels, isVector=vector), str(tmp_path / name))
    with pytest.raises(LsrError, match=cause):
        read_volume(tmp_path / name)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nii", "a.nii.gz", "a.mha"])
@pytest.mark.parametrize("kept", [0, 60, -200])
@pytest.mark.parametrize("compress", [False, True])
def test_a_cut_file_is_refused_in_one_line(tmp_path, name, kept, compress):
    write_volume(Volume(body(), OBLIQUE), path := tmp_path / name, compress)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(LsrError, match="damaged or incomplete") as refusal:
        read_volume(path)
    assert "\n" not in str(refusal.value)


def test_size_is_refused_from_the_header(tmp_path):
    header = b"NRRD0004\ntype: short\ndimension: 3\nsizes: 9000 9000 9000\nendian: little\nencoding: gzip\n\n"
    (tmp_path / "a.nrrd").write_bytes(header + gzip.compress(b"00"))
    with pytest.raises(LsrError, match=r"9000 x 9000 x 9000 voxels; the limits"):
        read_volume(tmp_path / "a.nrrd")
    check_shape((5000, 2048, 2048))


def test_a_mask_is_placed_by_its_geometry(tmp_path):
    scan = read_volume(volume_file(tmp_path / "scan.nrrd"))
    metal = scan.voxels > 2000
    whole = Volume(metal.astype(np.uint8) * 7, scan.affine).to_image()
    for index, image in enumerate([whole, whole[5:30, 30:10:-1, 1:], sitk.Compose(whole * 0, whole)]):
        sitk.WriteImage(image, str(path := tmp_path / f"{index}.seg.nrrd"))
        np.testing.assert_array_equal(read_mask(path, scan), metal)
    whole.SetOrigin((900, 0, 0))
    sitk.WriteImage(whole, str(path))
    with pytest.raises(LsrError, match="outside the scan"):
        read_mask(path, scan)
    sitk.WriteImage(sitk.GetImageFromArray(metal.astype(np.uint8)), str(path))
    with pytest.raises(LsrError, match="does not say where"):
        read_mask(path, scan)
    with pytest.raises(LsrError, match="no label map"):
        read_mask(tmp_path / "scan.nrrd", scan)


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


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_that_is_not_utf8_is_refused(tmp_path):
    path = volume_file(tmp_path / "a.nrrd").rename(tmp_path / os.fsdecode(b"caf\xe9.nrrd"))
    for attempt in (read_volume, volume_file):
        with pytest.raises(LsrError, match="not UTF-8"):
            attempt(path)


@pytest.mark.parametrize("names", [("ct.nii", "ct.nii.gz"), ("ct.nii.gz", "ct.nii")])
def test_the_named_nifti_is_the_one_read(tmp_path, names):
    for seed, name in enumerate(names):
        volume_file(tmp_path / name, body(seed=seed))
    for seed, name in enumerate(names):
        np.testing.assert_array_equal(read_volume(tmp_path / name).voxels, body(seed=seed))


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 1), (1, 2), (0, 2), (1, 0), (0, 0)])
def test_nifti_lies_where_simpleitk_puts_it(tmp_path, qform_code, sform_code):
    image = nibabel.Nifti1Image(body().T, None, nibabel.Nifti1Header(endianness=">"), dtype=">i2")
    image.set_qform(OBLIQUE, qform_code)
    image.set_sform(OBLIQUE + np.outer([5, 0, 0, 0], [0, 0, 0, 1]), sform_code)
    image.header.set_slope_inter(2, -7)
    image.to_filename(path := tmp_path / "a.nii")
    ours, theirs = read_volume(path), Volume.from_image(sitk.ReadImage(str(path)))
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-4)
    np.testing.assert_array_equal(ours.voxels, theirs.voxels)


@pytest.mark.parametrize("qform_code", [0, 1])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_a_sheared_nifti_keeps_its_shear(tmp_path, qform_code, kind):
    image = kind(body().T, np.diag([-1, -1, 1, 1]) @ TILTED)
    image.set_qform(image.affine, qform_code)
    image.to_filename(tmp_path / "a.nii.gz")
    np.testing.assert_allclose(read_volume(tmp_path / "a.nii.gz").affine, TILTED, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "line", "factor"),
    [
        ("a.nrrd", 'space units: "cm" "cm" "cm"', 10),
        ("a.nrrd", 'space units: "microns" "um" "µm"', 0.001),
        ("a.nhdr", 'spaceunits: "m" "m" "m"', 1000),
        ("a.nrrd", 'space units: "mm" "mm" "mm"', 1),
        ("a.mha", "DistanceUnits = cm", 10),
        ("a.nrrd", 'space units: "furlong" "furlong" "furlong"', None),
    ],
)
def test_other_units_become_millimetres(tmp_path, name, line, factor):
    sitk.WriteImage(Volume(body(), OBLIQUE).to_image(), str(path := tmp_path / name))
    before = b"DimSize" if name == "a.mha" else b"kinds:"
    path.write_bytes(path.read_bytes().replace(before, line.encode() + b"\n" + before, 1))
    if factor:
        np.testing.assert_allclose(read_volume(path).affine[:3], OBLIQUE[:3] * factor)
    else:
        with pytest.raises(LsrError, match="'furlong', an unknown unit"):
            read_volume(path)


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_units_are_found_whatever_ends_the_lines(tmp_path, ending):
    sitk.WriteImage(Volume(body(), OBLIQUE).to_image(), str(path := tmp_path / "a.nhdr"))
    header = path.read_bytes().replace(b"kinds:", b'space units: "cm" "cm" "cm"\nkinds:')
    path.write_bytes(ending.join([*header.splitlines(), b""]))
    np.testing.assert_allclose(read_volume(path).affine[:3], OBLIQUE[:3] * 10)


def test_nifti_in_microns(tmp_path):
    image = nibabel.Nifti1Image(body().T, np.diag([-1, -1, 1, 1]) @ OBLIQUE)
    image.header.set_xyzt_units("micron", "sec")
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(read_volume(tmp_path / "a.nii").affine[:3], OBLIQUE[:3] / 1000, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "data"), [("a.mha",) * 2, ("a.nrrd",) * 2, ("a.nii.gz",) * 2, ("a.mhd", "a.zraw"), ("a.nhdr", "a.raw.gz")]
)
def test_a_flipped_bit_in_compressed_voxels_is_never_read(tmp_path, name, data):
    sitk.WriteImage(Volume(body(), OBLIQUE).to_image(), str(tmp_path / name), useCompression=True)
    np.testing.assert_array_equal(read_volume(tmp_path / name).voxels, body())
    whole = (tmp_path / data).read_bytes()
    for place in range(700, len(whole) - 8, 301):
        (tmp_path / data).write_bytes(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
        with pytest.raises(LsrError, match="damaged"):
            read_volume(tmp_path / name)


@pytest.mark.parametrize(("endian", "skipped"), [("little", 0), ("big", 0), ("little", 6)])
def test_compressed_voxels_in_any_layout(tmp_path, endian, skipped):
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 48 48 4\nspace: RAS\nspace origin: (1,2,3)\n"
    header += f"space directions: (0,2,0) (-1,0,0) (0,0,-3)\nendian: {endian}\nencoding: gzip\nbyte skip: {skipped}\n\n"
    content = bytes(skipped) + body().astype(np.dtype("i2").newbyteorder(endian)).tobytes()
    (path := tmp_path / "a.nrrd").write_bytes(header.encode() + gzip.compress(content))
    volume = read_volume(path)
    np.testing.assert_array_equal(volume.voxels, body())
    np.testing.assert_array_equal(volume.affine, Volume.from_image(sitk.ReadImage(str(path))).affine)
    assert volume.voxels.flags.writeable


def test_a_mask_whose_axes_coincide_is_refused(tmp_path):
    image = nibabel.Nifti1Image(np.ones((8, 8, 4), np.uint8), None)
    image.set_sform([[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], 1)
    image.to_filename(tmp_path / "mask.nii")
    with pytest.raises(LsrError, match="axes coincide"):
        read_mask(tmp_path / "mask.nii", Volume(body(), OBLIQUE))


@pytest.mark.parametrize("pointer", ["s%02d.raw 1 4 1", "LIST\ns01.raw\ns02.raw\ns03.raw\ns04.raw"])
@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.nhdr", "NRRD0004\ntype: short\ndimension: 3\nsizes: 48 48 4\nendian: little\nencoding: raw\ndata file: "),
        ("a.mhd", "NDims = 3\nDimSize = 48 48 4\nElementType = MET_SHORT\nElementDataFile = "),
    ],
)
def test_the_files_behind_a_header_are_known(tmp_path, name, header, pointer):
    (tmp_path / name).write_text(header + pointer + "\n")
    for number, values in enumerate(body(), 1):
        values.tofile(tmp_path / f"s{number:02d}.raw")
    volume = read_volume(tmp_path / name)
    np.testing.assert_array_equal(volume.voxels, body())
    assert sorted(volume.files) == sorted(tmp_path.iterdir())
    (tmp_path / "s03.raw").unlink()
    with pytest.raises(LsrError, match=r"s03\.raw, which is missing"):
        read_volume(tmp_path / name)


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


def test_on_windows_simpleitk_gets_a_utf8_locale_for_a_moment(monkeypatch):
    locales = ["German_Germany.1252"]
    monkeypatch.setattr(locale, "setlocale", lambda kind, name=None: locales.append(name) if name else locales[-1])
    monkeypatch.setattr(sys, "platform", "win32")
    with unicode_paths():
        assert locales[-1].endswith(".UTF-8")
    assert locales[-1] == locales[0]
