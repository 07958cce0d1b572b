"""Voxels together with their place in the patient."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

COPIED = 200
"""In a map of generated voxels, whose other values are percentages: copied from an earlier scan of the patient."""


@dataclass(frozen=True, kw_only=True)
class StatedFields:
    """The circles that a DICOM header states: the one reconstructed, and the one in which rays were measured.

    Centres are (left, posterior) in the patient's coordinates. `None` stands for what the header leaves out.
    """

    reconstruction_diameter_mm: float | None = None
    reconstruction_centre_mm: tuple[float, float] | None = None
    data_collection_diameter_mm: float | None = None
    data_collection_centre_mm: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan as it is stored.

    Attributes:
        voxels: Grey values, indexed `[k, j, i]`.
        affine: The 4 x 4 matrix from `(i, j, k, 1)` to the patient's LPS millimetres. A tilted gantry shears it.
        slice_shifts: For unevenly spaced slices, `[k, 3]`: how far each lies from where `affine` puts it, in LPS mm.
        fields: What the scanner's header says of its fields.
        generated: Laid out like `voxels`, the map of what an earlier correction generated. See `Result.generated`.
    """

    voxels: np.ndarray
    affine: np.ndarray
    slice_shifts: np.ndarray | None = None
    fields: StatedFields | None = None
    generated: np.ndarray | None = None

    @property
    def spacing(self) -> np.ndarray:
        """Millimetres between voxels along i, j and k."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @classmethod
    def from_array(cls, voxels: np.ndarray, spacing_mm: tuple[float, float, float]) -> Volume:
        """Axial slices `[k, j, i]` with the patient's front in row 0, centred in x and y; spacing is (i, j, k)."""
        voxels = voxels[None] if voxels.ndim == 2 else voxels
        affine = np.diag([*spacing_mm, 1.0])
        affine[:2, 3] = -(np.array(voxels.shape[:0:-1][:2]) - 1) / 2 * spacing_mm[:2]
        return cls(voxels, affine)

    @classmethod
    def from_image(cls, image: sitk.Image) -> Volume:
        image = sitk.JoinSeries(image) if image.GetDimension() == 2 else image
        affine = np.eye(4)
        affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
        affine[:3, 3] = image.GetOrigin()
        return cls(sitk.GetArrayFromImage(image), affine)

    def to_image(self) -> sitk.Image:
        image = sitk.GetImageFromArray(self.voxels)
        image.SetSpacing(self.spacing.tolist())
        image.SetDirection((self.affine[:3, :3] / self.spacing).ravel().tolist())
        image.SetOrigin(self.affine[:3, 3].tolist())
        return image
