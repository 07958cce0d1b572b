"""A stack of TIFF slices, as micro-CT and industrial scanners write it: one file of many pages, or a folder."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, IMAGEDESCRIPTION, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT, TiffImageFile

from ..errors import LsrError, SpacingError
from ..volume.volume import Volume, check_memory, check_shape
from .provenance import StoredVolume, damaged

SAMPLE_KINDS = {1: "u", 2: "i", 3: "f"}
BLACK_IS_ZERO = 1
PILLOW_ERRORS = (OSError, SyntaxError, ValueError, TypeError, EOFError, UserWarning, Image.DecompressionBombError)


def read_tiff(paths: Sequence[Path], spacing_mm: tuple[float, float, float] | None, where: Path) -> StoredVolume:
    """Axial slices, in the order of their pages or of the numbers in their names. `where` names the stack."""
    if spacing_mm is None:
        raise SpacingError(f"{where} is a TIFF stack, which does not tell its voxel size.")
    if not all(0 < step < math.inf for step in spacing_mm):
        raise SpacingError(f"The voxel size {spacing_mm} is not above zero along every axis.")
    paths = _in_order(paths)
    slices: list[np.ndarray] = []
    for path in paths:
        for number, page in enumerate(_pages(path)):
            if number and len(paths) > 1:
                raise LsrError(f"{path} is a stack in itself. Give that file, and not its folder.")
            if slices and (page.shape, page.dtype) != (slices[0].shape, slices[0].dtype):
                raise LsrError(f"{path} differs from the first slice in size or type. Move it away.")
            slices.append(page)
            check_shape((len(slices), *page.shape))
            check_memory(len(slices) * page.nbytes)
    volume = Volume.from_array(np.stack(slices), spacing_mm)
    return StoredVolume(volume.voxels, volume.affine, files=tuple(paths))


def _in_order(paths: Sequence[Path]) -> Sequence[Path]:
    """Slices share a name but for its last number, which rises evenly."""
    if len(paths) == 1:
        return paths
    stacks: dict[Path, dict[int, Path]] = {}
    for path in paths:
        numbered = re.fullmatch(r"(.*?)(\d+)(\D*)", path.stem)
        name = path.parent / f"{numbered[1]}#{numbered[3]}" if numbered else path
        stacks.setdefault(name, {})[int(numbered[2]) if numbered else 0] = path
    stack = max(stacks.values(), key=len)
    if strays := set(paths) - set(stack.values()):
        raise LsrError(f"{min(strays)} is not named like the other slices, with a number of its own. Move it away.")
    numbers = sorted(stack)
    steps = np.diff(numbers)
    if (steps != steps.min()).any():
        raise LsrError(f"A slice is missing after {stack[numbers[int(steps.argmax())]]}. Copy the stack again.")
    return [stack[number] for number in numbers]


def _pages(path: Path) -> Iterator[np.ndarray]:
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("error", "Corrupt EXIF|Possibly corrupt|Truncated")  # or a cut file would lose pages
        try:
            picture = TiffImageFile(file)
            imagej = _imagej_fields(picture, path)
            for number in range(picture.n_frames):
                picture.seek(number)
                values = _grey_values(picture, path)
                if imagej.get("cf") == "0":  # ImageJ's straight-line calibration, by which it stores signed values
                    values = values * np.float32(imagej.get("c1", 1)) + np.float32(imagej.get("c0", 0))
                yield values
        except PILLOW_ERRORS as error:
            raise damaged(path, f"or it is a rare kind of TIFF: {' '.join(str(error).split())}") from error


def _imagej_fields(picture: TiffImageFile, path: Path) -> dict[str, str]:
    """What ImageJ says of the stack. Refuses one whose pages are not all its slices, once each."""
    description = str(picture.tag_v2.get(IMAGEDESCRIPTION, ""))
    fields = dict(re.findall(r"^(\w+)=(.*)$", description, re.MULTILINE)) if description.startswith("ImageJ") else {}
    counts = [int(fields.get(axis, 1)) for axis in ("channels", "slices", "frames")]
    if math.prod(counts) > max(counts):
        raise LsrError(f"{path} holds several channels or time points. Save one grey stack and give that.")
    if int(fields.get("images", 1)) > picture.n_frames:
        raise LsrError(f"{path} has pages for only some of its {fields['images']} slices. Save one file for each.")
    return fields


def _grey_values(page: TiffImageFile, path: Path) -> np.ndarray:
    """The page in the type in which it is stored, which Pillow widens."""
    tags = page.tag_v2
    bits = tags.get(BITSPERSAMPLE, (1,))
    if len(bits) > 1 or bits[0] not in (8, 16, 32) or tags.get(PHOTOMETRIC_INTERPRETATION) != BLACK_IS_ZERO:
        raise LsrError(f"{path} is a colour, inverted or black-and-white picture. Save the slices as 16-bit grey.")
    return np.asarray(page).astype(f"{SAMPLE_KINDS[tags.get(SAMPLEFORMAT, (1,))[0]]}{bits[0] // 8}")
