"""The RT Structure Set of a result: its body, its implant, and the anatomy that was not measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset, uid
from scipy import ndimage

from ...record import Result
from ...volume.hounsfield import AIR_HU
from ...volume.scale import Scale
from ...volume.volume import COPIED
from ..outputs import SOFTWARE_NAME
from .attributes import item
from .contours import outlines

SKIN_HU = -500.0  # halfway between air and soft tissue
COUCH_SHEET_MM = 5.0  # What is thinner is the shell of a couch, a mask or a cable.
LEAST_BODY_SHARE = 0.02  # A piece with less of the largest one's area in its slice is no limb.
MOSTLY_PERCENT = 50
STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, by which a structure set names its study


@dataclass(frozen=True)
class Structure:
    """A name of at most 16 letters, the type that planning systems sort it by (which may be empty), and a colour."""

    name: str
    interpreted_type: str
    description: str
    colour: tuple[int, int, int]


BODY = Structure("LSR Body", "EXTERNAL", "Outline of the patient by threshold. Check it before use.", (0, 200, 0))
IMPLANT = Structure("LSR Implant", "", "Metal, without its glow.", (255, 60, 60))
GENERATED = Structure("LSR Generated", "", "Anatomy that was generated, not measured.", (255, 170, 0))
REFERENCE = Structure("LSR Copied", "", "Anatomy that was copied from an earlier scan.", (60, 140, 255))


def structure_set(
    result: Result, positions: np.ndarray, study: Dataset, series_uid: str, images: Sequence[str]
) -> Dataset | None:
    """The structures of a result that are not empty, or `None` if all are.

    Args:
        positions: `[slice, 3]`, the first pixel of each slice in LPS mm.
        study: The attributes of the patient and the study.
        series_uid, images: The UIDs of the series that holds the result, and of its slices.
    """
    references = [item(ReferencedSOPClassUID=uid.CTImageStorage, ReferencedSOPInstanceUID=image) for image in images]
    contours: dict[Structure, list[Dataset]] = {BODY: [], IMPLANT: [], GENERATED: [], REFERENCE: []}
    for index, (position, reference) in enumerate(zip(positions, references, strict=True)):
        for structure, mask in _masks(result, index).items():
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


def _masks(result: Result, index: int) -> dict[Structure, np.ndarray]:
    """Each structure in one slice. Generated air is of no interest, so those two regions end at the skin."""
    values, settings = result.volume.voxels[index], result.record.settings
    scale = Scale(values.dtype, AIR_HU if settings.air is None else settings.air, settings.water or 0.0)
    body = _body(scale.hu_of(values), result.volume.spacing[1::-1])
    shares = result.generated.voxels[index]
    masks = {BODY: body, GENERATED: body & (shares >= MOSTLY_PERCENT) & (shares != COPIED)}
    masks[REFERENCE] = body & (shares == COPIED)
    if result.metal is not None:
        masks[IMPLANT] = result.metal.voxels[index] > 0
        masks[GENERATED] &= ~masks[IMPLANT]
    return masks


def _body(hu: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray:
    """The patient in one slice, with lungs and gas, and without the couch."""
    window = np.maximum(np.rint(COUCH_SHEET_MM / pixel_mm).astype(int) | 1, 1).tolist()
    dense = hu > SKIN_HU
    thick = ndimage.maximum_filter(ndimage.minimum_filter(dense, window), window)
    pieces, count = ndimage.label(thick)
    areas = np.bincount(pieces.ravel())
    areas[0] = 0
    if not count:
        return thick
    body = (areas >= LEAST_BODY_SHARE * areas.max())[pieces]
    body = ndimage.maximum_filter(body, 3) & dense  # The square window has blunted the outline's corners.
    air, _ = ndimage.label(np.pad(~body, 1, constant_values=True))
    return (air != air[0, 0])[1:-1, 1:-1]


def _contour(points: np.ndarray, image: Dataset) -> Dataset:
    """The numbers go in as text: pydicom would take seconds to check the million of a long series one by one."""
    text = "\\".join(f"{value:.3f}".rstrip("0").rstrip(".") for value in points.ravel().tolist()).encode()
    text += b" " * (len(text) % 2)
    contour = item(
        ContourImageSequence=[image], ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points)
    )
    contour.add_new("ContourData", "OB", text)  # The implicit syntax does not store that type.
    return contour
