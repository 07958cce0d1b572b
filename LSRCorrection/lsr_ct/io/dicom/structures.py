"""RT Structure Sets: write that of a result, and read a user's structure as a mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Literal

import numpy as np
import pydicom
from pydicom import Dataset, uid
from scipy import ndimage

from ...errors import LsrError, StructureChoiceError
from ...record import Result
from ...volume.hounsfield import Scale
from ...volume.volume import COPIED, MOSTLY_GENERATED, Volume
from ..folders import File
from ..outputs import SOFTWARE_NAME
from ..provenance import StoredVolume
from .attributes import item
from .contours import filled, outlines
from .frames import masked, parsing, quietly

SKIN_HU = -500.0  # halfway between air and soft tissue
COUCH_SHEET_MM = 5.0  # What is thinner is the shell of a couch, a mask or a cable.
LEAST_BODY_SHARE = 0.02  # A piece with less of the largest one's area in its slice is no limb.
STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, by which a structure set names its study


@dataclass(frozen=True)
class Structure:
    """A name of at most 16 letters, the type that planning systems sort it by (which may be empty), and a colour."""

    name: str
    interpreted_type: Literal["EXTERNAL", ""]
    description: str
    colour: tuple[int, int, int]


BODY = Structure("LSR Body", "EXTERNAL", "Outline of the patient by threshold. Check it before use.", (0, 200, 0))
IMPLANT = Structure("LSR Implant", "", "Metal, without its glow.", (255, 60, 60))
GENERATED = Structure("LSR Generated", "", "Anatomy that was generated, not measured.", (255, 170, 0))
REFERENCE = Structure("LSR Copied", "", "Anatomy that was copied from an earlier scan.", (60, 140, 255))


def structure_set(
    result: Result, scale: Scale, positions: np.ndarray, study: Dataset, series_uid: str, images: Sequence[str]
) -> Dataset | None:
    """The structures of a result that are not empty, or `None` if all are.

    Args:
        scale: The result's grey values.
        positions: `[slice, 3]`, the first pixel of each slice in LPS mm.
        study: The attributes of the patient and the study.
        series_uid, images: The UIDs of the series that holds the result, and of its slices.
    """
    references = [item(ReferencedSOPClassUID=uid.CTImageStorage, ReferencedSOPInstanceUID=image) for image in images]
    contours: dict[Structure, list[Dataset]] = {BODY: [], IMPLANT: [], GENERATED: [], REFERENCE: []}
    for index, (position, reference) in enumerate(zip(positions, references, strict=True)):
        for structure, mask in _masks(result, scale, index).items():
            for polygon in outlines(mask):
                contours[structure].append(_contour(position + polygon @ result.volume.affine[:3, :2].T, reference))
    present = dict(enumerate((structure for structure, drawn in contours.items() if drawn), 1))
    if not present:
        return None

    series = item(SeriesInstanceUID=series_uid, ContourImageSequence=references)
    in_study = item(
        ReferencedSOPClassUID=STUDY_CLASS,
        ReferencedSOPInstanceUID=study.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    frame_uid = study.FrameOfReferenceUID
    dataset = item(
        Modality="RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(None),
        SeriesDescription="LSR structures, not for diagnosis",
        OperatorsName=None,
        Manufacturer="LSR",
        ManufacturerModelName=SOFTWARE_NAME,
        SoftwareVersions=result.record.engine_version,
        InstanceNumber=1,
        StructureSetLabel="LSR",
        StructureSetDate=study.SeriesDate,
        StructureSetTime=study.SeriesTime,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[item(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[in_study])],
    )
    dataset.update(study)
    dataset.StructureSetROISequence = [
        item(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=frame_uid,
            ROIName=structure.name,
            ROIDescription=structure.description,
            ROIGenerationAlgorithm="AUTOMATIC",
        )
        for number, structure in present.items()
    ]
    dataset.ROIContourSequence = [
        item(ReferencedROINumber=number, ROIDisplayColor=list(structure.colour), ContourSequence=contours[structure])
        for number, structure in present.items()
    ]
    dataset.RTROIObservationsSequence = [
        item(
            ObservationNumber=number,
            ReferencedROINumber=number,
            RTROIInterpretedType=structure.interpreted_type,
            ROIInterpreter=None,
        )
        for number, structure in present.items()
    ]
    return dataset


def _masks(result: Result, scale: Scale, index: int) -> dict[Structure, np.ndarray]:
    """Each structure in one slice. Generated air is of no interest, so those two regions end at the skin."""
    body = _body(result.volume.voxels[index] > scale.grey_of(SKIN_HU), result.volume.spacing[1::-1])
    shares = result.generated.voxels[index]
    masks = {BODY: body, GENERATED: body & (shares >= MOSTLY_GENERATED) & (shares != COPIED)}
    masks[REFERENCE] = body & (shares == COPIED)
    if result.metal is not None:
        masks[IMPLANT] = result.metal.voxels[index] > 0
        masks[GENERATED] &= ~masks[IMPLANT]
    return masks


def _body(dense: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray:
    """The patient among a slice's dense pixels, with lungs and gas, and without the couch."""
    window = (np.rint(COUCH_SHEET_MM / pixel_mm).astype(int) | 1).tolist()
    thick = _dilated(~_dilated(~dense, window), window)
    pieces, count = ndimage.label(thick)
    if not count:
        return thick
    areas = np.bincount(pieces[thick])
    body = (areas >= LEAST_BODY_SHARE * areas.max()).take(pieces)
    body = _dilated(body, (3, 3)) & dense  # The square window has blunted the outline's corners.
    air, _ = ndimage.label(np.pad(~body, 1, constant_values=True))
    return (air != air[0, 0])[1:-1, 1:-1]


def _dilated(mask: np.ndarray, window: Sequence[int]) -> np.ndarray:
    """By a rectangle of odd sides. On booleans, shifts take a tenth of the time of SciPy's filter."""
    height, width = mask.shape
    padded = np.pad(mask, [(side // 2, side // 2) for side in window], "edge")
    rows = reduce(np.logical_or, (padded[shift : shift + height] for shift in range(window[0])))
    return reduce(np.logical_or, (rows[:, shift : shift + width] for shift in range(window[1])))


def _contour(points: np.ndarray, image: Dataset) -> Dataset:
    """The numbers go in as text: pydicom would take seconds to check the million of a long series one by one."""
    text = "\\".join(map(str, points.round(3).ravel().tolist())).encode()
    text += b" " * (len(text) % 2)
    contour = item(
        ContourImageSequence=[image], ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points)
    )
    contour.add_new("ContourData", "OB", text)  # The implicit syntax does not store that type.
    return contour


@quietly()
def read_structure(path: Path, name: str | None, scan: Volume) -> np.ndarray:
    """True on the scan's voxels inside the structure of that name. A set of one structure needs no name."""
    with parsing(path):
        with File(path).open() as file:
            dataset = pydicom.dcmread(file, force=True)  # type: ignore[arg-type]
        if dataset.get("Modality") != "RTSTRUCT":
            raise LsrError(
                f"The mask {path} is no RT Structure Set, and no NRRD, NIfTI or MetaImage file. Give one of those."
            )
        if "RTROIObservationsSequence" not in dataset:  # It follows the contours, so a cut file lacks it.
            raise EOFError
        chosen = _choose(dataset, name, path)
        by_number = {roi.ReferencedROINumber: _closed_contours(roi) for roi in dataset.ROIContourSequence}
        contours = by_number.get(chosen.ROINumber)
    drawn_in = chosen.get("ReferencedFrameOfReferenceUID")
    frames = scan.frames if isinstance(scan, StoredVolume) else ()
    if frames and drawn_in and frames[0].get("FrameOfReferenceUID", drawn_in) != drawn_in:
        raise LsrError(f"{path} was drawn in another frame of reference than this scan's. Give this scan's own set.")
    if not contours:
        raise LsrError(f"That structure of {path} has no closed contour. Draw it, or choose another.")
    return filled(contours, [points for roi in by_number.values() for points in roi], scan, path)


def _choose(dataset: Dataset, name: str | None, path: Path) -> Dataset:
    """The structure of exactly that name, or else the one that differs from it only in case."""
    structures = list(dataset.StructureSetROISequence)
    names = [str(structure.get("ROIName") or "").strip() for structure in structures]
    matches = [index for index, other in enumerate(names) if name in (None, other)]
    if name is not None and not matches:
        matches = [index for index, other in enumerate(names) if other.casefold() == name.strip().casefold()]
    if len(matches) == 1:
        return structures[matches[0]]
    if name is not None and matches:
        raise LsrError(f"{path} holds {len(matches)} structures named {name!r}. Give the metal's a name of its own.")
    cause = f"{len(names)} structures" if name is None else f"no structure {name!r}, only"
    raise StructureChoiceError(
        f"{path} holds {cause}: {', '.join(repr(masked(n, dataset, long_numbers=False)) for n in names)}."
    )


def _closed_contours(roi: Dataset) -> list[np.ndarray]:
    """Each as `[point, 3]` in LPS mm."""
    closed = [part for part in roi.get("ContourSequence", ()) if part.ContourGeometricType.startswith("CLOSED")]
    texts = [part.get_item("ContourData").value for part in closed]
    return [np.array(text.strip(b" \0").split(b"\\"), float).reshape(-1, 3) for text in texts if text]
