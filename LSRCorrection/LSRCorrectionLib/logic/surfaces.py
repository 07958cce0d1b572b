"""Closed surfaces of a result's bone and implant, as models that Slicer exports to STL or OBJ."""

from __future__ import annotations

import numpy as np
import slicer
import vtk
from lsr_ct.errors import LsrError
from lsr_ct.volume.hounsfield import AIR_HU, Scale
from lsr_ct.volume.volume import cropped, shifted
from scipy import ndimage
from slicer import vtkMRMLModelNode, vtkMRMLScalarVolumeNode

from . import handover, nodes, segments

BONE_ROLE = "LSR.BoneSurface"
IMPLANT_ROLE = "LSR.ImplantSurface"
ROLES = BONE_ROLE, IMPLANT_ROLE
WRITTEN_ATTRIBUTE = "LSR.AsWritten"
BONE_HU = 250.0  # above soft tissue with its noise, and below most of the cortex
BONE_COLOUR = (0.95, 0.89, 0.76)
BONE_OPACITY = 0.6  # so that an implant shows through
SMALLEST_BONE_MM3 = 50.0  # smaller parts are noise or calcified specks
SMOOTHING_PASS_BAND = 0.5  # of the windowed sinc filter; at its usual 0.1, a wire one voxel thick all but vanishes


def make_surfaces(result: vtkMRMLScalarVolumeNode, bone_hu: float = BONE_HU) -> list[vtkMRMLModelNode]:
    """The bone, and the implant if there is one. They replace earlier ones that the user has not changed."""
    voxels = nodes.voxels_of(result)
    record = handover.record_of(result)
    if record is None:
        raise LsrError("This volume is not a result of LSR. Correct a scan first.")
    scale = Scale.unchecked(voxels, record.settings.air, record.settings.water)
    to_ras = nodes.ijk_to_ras(result)
    implant = handover.implant_of(result)
    dense = voxels >= scale.grey_of(bone_hu)
    if implant is not None:
        dense &= ~implant
    bone = _large_parts(dense, SMALLEST_BONE_MM3 / abs(np.linalg.det(to_ras)))
    if not bone.any():
        raise LsrError(f"Nothing in the result reaches {bone_hu:g} HU. Give a lower threshold for bone.")
    box, box_to_ras = cropped(bone, to_ras, margin=1)
    hu = np.maximum(scale.hu_of(voxels[box]), AIR_HU)
    if implant is not None:
        hu[implant[box]] = 0
    np.minimum(hu, bone_hu - 1, out=hu, where=~bone[box])
    hu -= bone_hu - 0.5

    withdraw_surfaces(result)
    name = "bone, partly generated" if result.GetAttribute(handover.STATEMENT_ATTRIBUTE) else "bone"
    models = [_add_model(result, BONE_ROLE, name, BONE_COLOUR, _surface(hu, box_to_ras))]
    if implant is not None and implant.any():
        box, box_to_ras = cropped(implant, to_ras, margin=1)
        surface = _surface(implant[box] - np.float32(0.5), box_to_ras)
        models.append(_add_model(result, IMPLANT_ROLE, "implant surface", segments.IMPLANT.colour, surface))
        nodes.ensure_display(models[0]).SetOpacity(BONE_OPACITY)
    return models


def withdraw_surfaces(result: vtkMRMLScalarVolumeNode) -> None:
    """Remove the surfaces that are still as LSR made them, and leave any other to the user."""
    for role in ROLES:
        model = nodes.release(result, role, vtkMRMLModelNode)
        if model and model.GetAttribute(WRITTEN_ATTRIBUTE) == _signature(model):
            nodes.remove(model)


def _signature(model: vtkMRMLModelNode) -> str:
    """Changes when the model is cut, remeshed, smoothed, moved or renamed."""
    mesh = model.GetMesh()
    return f"{model.GetName()} {mesh.GetNumberOfPoints()} {np.round(mesh.GetBounds(), 2).tolist()}" if mesh else ""


def _large_parts(mask: np.ndarray, fewest_voxels: float) -> np.ndarray:
    labels, _count = ndimage.label(mask)
    large = np.bincount(labels[mask], minlength=1) >= max(fewest_voxels, 1)
    parts = mask.copy()
    parts[mask] = large[labels[mask]]
    return parts


def _surface(excess: np.ndarray, to_ras: np.ndarray) -> vtk.vtkPolyData:
    """Where values `[k, j, i]` cross zero, in RAS. It is closed where the array ends, too."""
    padded = np.pad(excess, 1, mode="edge")
    np.copysign(padded, -1, out=padded)  # puts the surface half a voxel beyond the array's last
    padded[1:-1, 1:-1, 1:-1] = excess
    image = vtk.vtkImageData()
    nodes.fill_image(image, padded)
    contour = vtk.vtkFlyingEdges3D()
    contour.SetInputData(image)
    contour.SetValue(0, 0)
    contour.ComputeNormalsOff()
    contour.ComputeScalarsOff()

    smooth = vtk.vtkWindowedSincPolyDataFilter()
    smooth.SetInputConnection(contour.GetOutputPort())
    smooth.SetPassBand(SMOOTHING_PASS_BAND)
    smooth.NormalizeCoordinatesOn()

    placement = vtk.vtkTransform()
    placement.SetMatrix(slicer.util.vtkMatrixFromArray(shifted(to_ras, (-1, -1, -1))))
    place = vtk.vtkTransformFilter()
    place.SetInputConnection(smooth.GetOutputPort())
    place.SetTransform(placement)

    normals = vtk.vtkPolyDataNormals()
    normals.SetInputConnection(place.GetOutputPort())
    normals.SplittingOff()
    normals.SetFlipNormals(bool(np.linalg.det(to_ras) < 0))  # a mirrored grid turns the surface inside out
    normals.Update()
    return normals.GetOutput()


def _add_model(
    result: vtkMRMLScalarVolumeNode, role: str, suffix: str, colour: tuple[float, ...], surface: vtk.vtkPolyData
) -> vtkMRMLModelNode:
    model = nodes.add_beside(result, vtkMRMLModelNode, suffix)
    model.SetAndObservePolyData(surface)
    nodes.ensure_display(model).SetColor(colour)
    model.SetAttribute(WRITTEN_ATTRIBUTE, _signature(model))
    result.SetNodeReferenceID(role, model.GetID())
    return model
