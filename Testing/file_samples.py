"""Small scans, and DICOM series made of them, for the tests of files and commands."""

import copy

import numpy as np
from lsr_ct.io.dicom.attributes import save
from lsr_ct.io.write import write_volume
from lsr_ct.volume.volume import Volume
from pydicom import Dataset, uid

PATIENT_NAME, PATIENT_ID = "Müller^Zoë", "ID4711"
STUDY_UID, FRAME_UID = "2.25.11", "2.25.12"
OBLIQUE = np.array([[0.6, -1.6, 0, 10], [0.8, 1.2, 0, -20], [0, 0, -3, 30], [0, 0, 0, 1]])
TILTED = np.array([[1, 0, 0, 10], [0, 0.96, 0, -20], [0, -0.28, 3, 30], [0, 0, 0, 1]])


def body(slices=4, size=48, metal=False, seed=0):
    """An ellipse of tissue with fat, a bone and noise, in air. No two slices are alike and none is symmetric."""
    down, right = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    radius = np.hypot(down / 0.6, right / 0.8)
    hu = np.select([np.hypot(down - 0.3, right - 0.1) < 0.12, radius < 0.85, radius < 1], [700, 40, -100], -1000)
    hu = hu + np.random.default_rng(seed).normal(0, 8, (slices, size, size))
    if metal:
        hu[1:3, np.hypot(down - 0.1, right + 0.3) < 0.06] = 3071
    return np.rint(hu).clip(-1024, 3071).astype(np.int16)


def outside_field(size=48):
    return np.hypot(*np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]) > 1


def volume_file(path, voxels=None, pixel_mm=8.0):
    write_volume(Volume.from_array(body(metal=True) if voxels is None else voxels, (pixel_mm, pixel_mm, 3.0)), path)
    return path


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def slices_of(hu, number=2, positions=None, **attributes):
    """One dataset for each slice, stored as most scanners do: unsigned, with an intercept of -1024."""
    datasets = []
    for index, values in enumerate(hu):
        dataset = item(
            SpecificCharacterSet="ISO_IR 100",
            ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
            Modality="CT",
            PatientName=PATIENT_NAME,
            PatientID=PATIENT_ID,
            PatientPosition="HFS",
            StudyInstanceUID=STUDY_UID,
            FrameOfReferenceUID=FRAME_UID,
            SeriesInstanceUID=f"2.25.10{number}",
            SeriesNumber=number,
            SeriesDescription=f"Thorax Müller {PATIENT_ID}",
            InstanceNumber=1,
            ImagePositionPatient=list(positions[index]) if positions is not None else [-188, -141, 3 * index - 50],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            PixelSpacing=[6, 8],
            SliceThickness=3,
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            Rows=values.shape[0],
            Columns=values.shape[1],
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
        )
        dataset.update(attributes)
        datasets.append(store(dataset, values))
    return datasets


def store(dataset, hu, slope=1, intercept=-1024, signed=False):
    stored = np.rint((hu.astype(float) - intercept) / slope).astype("<i2" if signed else "<u2")
    dataset.update({"RescaleSlope": slope, "RescaleIntercept": intercept, "PixelRepresentation": int(signed)})
    dataset.add_new("PixelData", "OW", stored.tobytes())
    return dataset


def write_slices(datasets, folder, name="IM{:03d}", kind=uid.CTImageStorage):
    """Files without an ending, whose names are out of slice order."""
    folder.mkdir(parents=True, exist_ok=True)
    for dataset, number in zip(datasets, np.random.default_rng(3).permutation(len(datasets)), strict=True):
        save(dataset, folder / name.format(number), kind)
    return folder


def write_enhanced(datasets, folder):
    """The slices as the frames of one enhanced CT file, last first."""
    datasets = datasets[::-1]
    whole = copy.deepcopy(datasets[0])

    def group(dataset, *keywords):
        return [item(**{keyword: dataset[keyword].value for keyword in keywords})]

    whole.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=group(whole, "ImageOrientationPatient"),
            PixelMeasuresSequence=group(whole, "PixelSpacing", "SliceThickness"),
        )
    ]
    whole.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=group(dataset, "ImagePositionPatient"),
            PixelValueTransformationSequence=group(dataset, "RescaleSlope", "RescaleIntercept"),
        )
        for dataset in datasets
    ]
    del whole.ImageOrientationPatient, whole.ImagePositionPatient, whole.PixelSpacing, whole.SliceThickness
    del whole.RescaleSlope, whole.RescaleIntercept
    whole.NumberOfFrames, whole.PixelData = len(datasets), b"".join(dataset.PixelData for dataset in datasets)
    return write_slices([whole], folder, kind=uid.EnhancedCTImageStorage)
