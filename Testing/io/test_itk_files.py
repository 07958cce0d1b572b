import gzip
import locale
import os
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from file_samples import OBLIQUE, body, volume_file
from lsr_ct.errors import LsrError
from lsr_ct.io.itk_files import unicode_paths
from lsr_ct.io.read import read_volume
from lsr_ct.volume.volume import Volume, check_shape


def test_size_is_refused_from_the_header(tmp_path):
    header = b"NRRD0004\ntype: short\ndimension: 3\nsizes: 9000 9000 9000\nendian: little\nencoding: gzip\n\n"
    (tmp_path / "a.nrrd").write_bytes(header + gzip.compress(b"00"))
    with pytest.raises(LsrError, match=r"9000 x 9000 x 9000 voxels; the limits"):
        read_volume(tmp_path / "a.nrrd")
    check_shape((5000, 2048, 2048))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_that_is_not_utf8_is_refused(tmp_path):
    path = volume_file(tmp_path / "a.nrrd").rename(tmp_path / os.fsdecode(b"caf\xe9.nrrd"))
    for attempt in (read_volume, volume_file):
        with pytest.raises(LsrError, match="not UTF-8"):
            attempt(path)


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


def test_on_windows_simpleitk_gets_a_utf8_locale_for_a_moment(monkeypatch):
    locales = ["German_Germany.1252"]
    monkeypatch.setattr(locale, "setlocale", lambda kind, name=None: locales.append(name) if name else locales[-1])
    monkeypatch.setattr(sys, "platform", "win32")
    with unicode_paths():
        assert locales[-1].endswith(".UTF-8")
    assert locales[-1] == locales[0]
