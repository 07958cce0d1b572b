"""Make and save datasets, and copy from a source slice the attributes that still describe a derived one."""

from __future__ import annotations

import copy
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pydicom
from pydicom import DataElement, Dataset, datadict, uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import FileMetaDataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag

from .frames import Frame


def _tags(keywords: str) -> set[int]:
    return {datadict.keyword_dict[keyword] for keyword in keywords.split()}


# The patient and the study, which every object of the study repeats.
STUDY_GROUPS = {0x0010, 0x0012, 0x0032, 0x0038}
STUDY = _tags(
    """StudyInstanceUID StudyDate StudyTime StudyID StudyDescription AccessionNumber IssuerOfAccessionNumberSequence
    ReferringPhysicianName PhysiciansOfRecord ProcedureCodeSequence TimezoneOffsetFromUTC FrameOfReferenceUID
    PositionReferenceIndicator LongitudinalTemporalInformationModified"""
)
# The acquisition (scanner, rays, contrast, gating, diameters), and the rest of what describes the image.
IMAGE_GROUPS = {0x0018}
IMAGE = _tags(
    """Manufacturer ManufacturerModelName InstitutionName InstitutionAddress InstitutionalDepartmentName StationName
    OperatorsName PerformingPhysicianName AcquisitionDate AcquisitionTime AcquisitionDateTime AcquisitionNumber
    IrradiationEventUID AnatomicRegionSequence Laterality ImageLaterality SliceLocation ImageComments
    TemporalPositionIdentifier NumberOfTemporalPositions NominalPercentageOfCardiacPhase
    NominalPercentageOfRespiratoryPhase QualityControlImage BurnedInAnnotation RecognizableVisualFeatures
    LossyImageCompression LossyImageCompressionRatio LossyImageCompressionMethod WindowCenter WindowWidth
    WindowCenterWidthExplanation VOILUTFunction RescaleType RequestAttributesSequence"""
)
# These must be present, even if empty.
STUDY_REQUIRED = """PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime StudyID AccessionNumber
    ReferringPhysicianName PositionReferenceIndicator""".split()  # noqa: SIM905
IMAGE_REQUIRED = ("Manufacturer", "PatientPosition", "SliceThickness", "KVP", "AcquisitionNumber")

# What an enhanced file calls the attributes of a plain CT image.
PLAIN_NAMES = {
    "XRayTubeCurrentInmA": "XRayTubeCurrent",
    "ExposureInmAs": "Exposure",
    "ExposureTimeInms": "ExposureTime",
    "FrameAcquisitionNumber": "AcquisitionNumber",
    "FrameAcquisitionDateTime": "AcquisitionDateTime",
    "FrameComments": "ImageComments",
    "FrameLaterality": "ImageLaterality",
    "TemporalPositionIndex": "TemporalPositionIdentifier",
}
# An enhanced multi-energy file holds these in its header and its functional groups, and a plain one in one item.
ENERGY_ACQUISITION = _tags(
    """MultienergyAcquisitionDescription MultienergyCTXRaySourceSequence MultienergyCTXRayDetectorSequence
    MultienergyCTPathSequence CTAcquisitionDetailsSequence CTGeometrySequence CTExposureSequence
    CTXRayDetailsSequence"""
)
ENERGY_GROUPS = _tags("MultienergyCTProcessingSequence MultienergyCTCharacteristicsSequence")
PATH_REFERENCES = _tags("ReferencedPathIndex ReferencedXRaySourceIndex")


class Copier:
    """Copies attributes without their private parts. A malformed one is left out, so that it costs no result.

    Attributes:
        malformed: The keywords of those left out.
    """

    def __init__(self, source: Frame) -> None:
        self.malformed: set[str] = set()
        self._character_set = source.get("SpecificCharacterSet", "ISO_IR 100")
        self._checked: dict[object, DataElement] = {}  # by their bytes, most of which every slice repeats

    def copy_study(self, source: Frame) -> Dataset:
        """The patient, the study and the frame of reference."""
        study = item(SpecificCharacterSet=self._character_set)
        self._copy(source, self._present(source, STUDY_GROUPS, STUDY), study)
        for keyword in STUDY_REQUIRED:
            study.setdefault(keyword, None)
        return study

    def copy_image(self, source: Frame) -> Dataset:
        """How a slice was acquired and what it shows, in the attributes of a plain CT image."""
        image = Dataset()
        tags = self._present(source, IMAGE_GROUPS, IMAGE)
        self._copy(source, tags - ENERGY_ACQUISITION - PATH_REFERENCES if source.groups else tags, image)
        if source.groups:
            self._translate_enhanced(source, image)
        for keyword in IMAGE_REQUIRED:
            image.setdefault(keyword, None)
        if "ImageLaterality" in image:
            image.pop("Laterality", None)
        elif "BodyPartExamined" not in image:
            image.setdefault("Laterality", None)  # Required unless the body part is known to be unpaired.
        return image

    def _translate_enhanced(self, source: Frame, image: Dataset) -> None:
        for enhanced, plain in PLAIN_NAMES.items():
            if (value := source.get(enhanced)) is not None:
                whole = datadict.dictionary_VR(plain) == "IS"
                setattr(image, plain, round(source.number(enhanced, 0)) if whole else value)
        agents = [str(agent.get("CodeMeaning", "")) for agent in source.get("ContrastBolusAgentSequence", ())]
        if agents:
            image.ContrastBolusAgent = ", ".join(agents)[:64]
        if source.get("MultienergyCTAcquisition") == "YES":
            self._copy(source, ENERGY_GROUPS, image)
            image.MultienergyCTAcquisitionSequence = [Dataset()]
            self._copy(source, ENERGY_ACQUISITION, image.MultienergyCTAcquisitionSequence[0])
            image.KVP = None  # There is one for each energy, in that item.

    def _present(self, source: Frame, groups: set[int], others: set[int]) -> set[int]:
        tags = {tag for part in (*source.items, source.header) for tag in part.keys()}  # noqa: SIM118 (reads no value)
        return {tag for tag in tags if tag in others or (tag >> 16 in groups and tag in datadict.DicomDictionary)}

    def _copy(self, source: Frame, tags: Iterable[int], target: Dataset) -> None:
        for tag in map(BaseTag, tags):
            holder = source.holder(tag)
            if holder is None:
                continue
            try:
                stored = holder.get_item(tag)
                key = (tag, stored.VR, stored.value) if isinstance(stored, RawDataElement) else (tag, id(holder))
                if key not in self._checked and (element := source.element(tag)) is not None:
                    element = copy.deepcopy(element) if element.VR == "SQ" else element
                    self._clean(element)
                    self._checked[key] = element
                target.add(copy.copy(self._checked[key]))
            except Exception:  # pydicom has no one exception for a value that it cannot read or write
                self.malformed.add(datadict.keyword_for_tag(tag))

    def _clean(self, element: DataElement) -> None:
        """Remove the private parts of a sequence. Raises if any value is malformed."""
        if element.VR == "SQ":
            for part in element.value:
                part.remove_private_tags()
                for inner in part:
                    self._clean(inner)
            return
        if element.VR in ("DS", "IS") and not element.is_empty:
            values = element.value if isinstance(element.value, MultiValue) else [element.value]
            if not all(math.isfinite(float(value)) for value in values if value != ""):
                raise ValueError
        trial = DicomBytesIO()
        trial.is_little_endian = True
        trial.is_implicit_VR = False
        write_data_element(trial, element, self._character_set)


def item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def code(value: str, meaning: str, scheme: str = "DCM") -> list[Dataset]:
    return [item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def decimals(numbers: Iterable[float]) -> list[str]:
    """DICOM allows a decimal 16 characters."""
    return [f"{round(float(number), 9) + 0:.10g}" for number in numbers]


def save(dataset: Dataset, path: Path, kind: str, syntax: str = uid.ExplicitVRLittleEndian) -> None:
    """Write `dataset` as a new instance of the SOP class `kind`, with pydicom 2 or 3."""
    dataset.SOPClassUID = kind
    dataset.SOPInstanceUID = uid.generate_uid(None)
    dataset.file_meta = FileMetaDataset()  # pydicom copies those two into it.
    dataset.file_meta.TransferSyntaxUID = uid.UID(syntax)
    encoded = io.BytesIO()  # pydicom would wrap a fault of the disk in a traceback of its own.
    if pydicom.__version__.startswith("2."):
        dataset.is_little_endian = True
        dataset.is_implicit_VR = syntax == uid.ImplicitVRLittleEndian
        dataset.save_as(encoded, write_like_original=False)
    else:
        dataset.save_as(encoded, enforce_file_format=True)
    path.write_bytes(encoded.getbuffer())
