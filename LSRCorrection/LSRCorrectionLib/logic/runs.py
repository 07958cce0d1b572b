"""The module's kinds of work. Each `start_` function starts a job, and says how its reply gets into the scene."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import slicer
import vtk
from lsr_ct.errors import LsrError
from lsr_ct.record import Record
from lsr_ct.settings import Settings
from lsr_ct.volume.volume import FLIP_RAS_LPS, Volume
from slicer import vtkMRMLScalarVolumeNode

from . import handover, nodes, packages, surfaces
from .job import Job

Product = TypeVar("Product", covariant=True)

SAMPLE_WINDOW_HU = 700, 50  # width and level


@dataclass(frozen=True)
class Run(Generic[Product]):
    """Work under way. The scene stays as it is until `finish`.

    Attributes:
        take_reply: Makes the product of the finished job.
        source: The volume without which the work is pointless.
    """

    job: Job
    take_reply: Callable[[], Product]
    source: vtkMRMLScalarVolumeNode | None = None

    def finish(self) -> Product:
        """Wait for the worker. If it made a volume, put that into the scene and return it."""
        with contextlib.closing(self.job):
            self.job.wait()
            try:
                return self.take_reply()
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold mapped files, which Windows cannot delete
                raise


def start_correction(
    source: vtkMRMLScalarVolumeNode,
    target: vtkMRMLScalarVolumeNode | None,
    settings: Settings,
    mask: np.ndarray | None = None,
    reference: vtkMRMLScalarVolumeNode | None = None,
) -> Run[vtkMRMLScalarVolumeNode]:
    volume = handover.marked_volume_of(source)
    check_volumes(source, target, reference)
    if not nodes.if_in_scene(source):
        raise LsrError("The input volume is not in the scene. Add it to the scene first.")
    earlier = None if reference is None else _as_it_lies_over(reference, source)
    job = Job.start("correct", {"settings": settings.to_dict()}, input=volume, mask=mask, reference=earlier)
    shape = volume.voxels.shape
    affine = volume.affine

    def in_ras(key: str) -> Volume:
        """A volume of the reply, placed from where the input lies now, in case a transform was hardened meanwhile."""
        made = job.exchange.volume(key)
        return Volume(made.voxels, nodes.ijk_to_ras(source) @ np.linalg.solve(affine, made.affine).round(9))

    def take_reply() -> vtkMRMLScalarVolumeNode:
        reply = job.reply()
        if not nodes.if_in_scene(source) or nodes.voxels_of(source).shape != shape:
            raise LsrError("The input volume was deleted or resampled during the correction. Run it again.")
        corrected = in_ras("output")
        output = handover.write_volume(source, nodes.if_in_scene(target), corrected.voxels, corrected.affine)
        handover.write_account(output, Record.from_json(reply["record"]), reply["statement"], reply["map"])
        handover.write_segments(output, {name: in_ras(name) for name in reply["segments"]})
        surfaces.withdraw_surfaces(output)
        return output

    return Run(job, take_reply, source)


def start_sample() -> Run[vtkMRMLScalarVolumeNode]:
    """Generate a scan with implants and a truncated field."""
    job = Job.start("sample", {})

    def take_reply() -> vtkMRMLScalarVolumeNode:
        job.reply()
        sample = job.exchange.volume("output")
        node = vtkMRMLScalarVolumeNode()
        node.SetName(nodes.free_name("Sample CT"))
        nodes.fill_volume(node, sample.voxels, FLIP_RAS_LPS @ sample.affine)
        slicer.mrmlScene.AddNode(node)
        nodes.set_window(node, *SAMPLE_WINDOW_HU)
        return node

    return Run(job, take_reply)


def start_export(result: vtkMRMLScalarVolumeNode, folder: str | os.PathLike[str]) -> Run[object]:
    """Save a result as the derived DICOM series that the `lsr` command writes."""
    corrected = handover.marked_volume_of(result, "result")
    record = handover.record_of(result)
    original = handover.original_of(result)
    files = handover.dicom_files(original)
    if record is None or original is result or not files:
        raise LsrError(
            "Only a result whose input was loaded from the DICOM database, and is still in the scene, can be saved "
            "as a derived series. Use Export to DICOM in the Data module."
        )
    loaded = nodes.voxels_of(original)
    placement = np.linalg.solve(nodes.affine_of(original), corrected.affine)
    across_slices = placement[:, 2], placement[2]
    same_slices = np.allclose(across_slices, (0, 0, 1, 0), atol=handover.SAME_PLACE_VOXELS)
    if not same_slices or len(loaded) != len(corrected.voxels):
        raise LsrError("The result no longer lies on its input's slices. Use Export to DICOM in the Data module.")
    request = {
        "files": files,
        "folder": str(Path(folder).absolute()),
        "placement": placement.round(6).tolist(),
        "record": record.to_json(),
    }
    job = Job.start("export", request, input=loaded, output=corrected, implant=handover.implant_of(result))
    return Run(job, job.reply)


def start_installation(requirements: Sequence[str]) -> Run[None]:
    extension = packages.torch_extension() if packages.TORCH in requirements else None
    job = Job.start("install", {"requirements": requirements, "pins": packages.pins(), "torch_extension": extension})

    def take_reply() -> None:
        importlib.invalidate_caches()
        try:
            job.reply()
        except LsrError as error:
            cause = packages.pips_cause(job.log) or error
            raise LsrError(f"The packages could not be installed. {cause}") from None

    return Run(job, take_reply)


def install_now(requirements: Sequence[str]) -> None:
    """Install without a question or a dialog, and print what pip prints."""
    if requirements:
        installation = start_installation(requirements)
        installation.job.relay()
        installation.finish()


def check_volumes(
    source: vtkMRMLScalarVolumeNode | None,
    target: vtkMRMLScalarVolumeNode | None,
    reference: vtkMRMLScalarVolumeNode | None,
) -> None:
    """Refuse an output that would overwrite what the correction reads, and an input that is its own earlier scan."""
    if reference is not None and reference is source:
        raise LsrError("The earlier scan is the input volume itself. Choose another scan of this patient, or none.")
    if target is None:
        return
    if target is source or target is reference:
        role = "input volume" if target is source else "earlier scan"
        raise LsrError(f"The output is the {role}, which is never overwritten. Choose another output, or none.")
    if not nodes.is_scalar_volume(target) or not nodes.if_in_scene(target):
        raise LsrError("The output is not a grey volume in the scene. Choose one, or none to create a new volume.")


def _as_it_lies_over(reference: vtkMRMLScalarVolumeNode, source: vtkMRMLScalarVolumeNode) -> Volume:
    """The reference in the input's coordinates, so that the user's own rigid alignment is the registration's start."""
    volume = handover.marked_volume_of(reference, "reference")
    linear = vtk.vtkTransform()
    if not slicer.vtkMRMLTransformNode.IsGeneralTransformLinear(nodes.transform_between(reference, source), linear):
        return volume
    to_source = slicer.util.arrayFromVTKMatrix(linear.GetMatrix())
    return dataclasses.replace(volume, affine=FLIP_RAS_LPS @ to_source @ nodes.ijk_to_ras(reference), fields=None)
