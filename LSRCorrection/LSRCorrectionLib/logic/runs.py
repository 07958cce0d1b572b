"""The module's kinds of work, each a job with a way into the scene."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
import traceback
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import slicer
import vtk
from lsr_ct.errors import LsrError
from lsr_ct.record import Record
from lsr_ct.settings import Settings
from lsr_ct.volume.volume import Volume
from slicer import vtkMRMLScalarVolumeNode

from . import nodes, origin, output, packages, surfaces
from .job import STREAMS, Job
from .tasks import Message

SAMPLE_WINDOW_HU = 700, 50  # width and level


class Run:
    """Work under way. The scene stays as it is until `finish`.

    Attributes:
        source: The volume without which the work is pointless.
    """

    job: Job
    source: vtkMRMLScalarVolumeNode | None = None

    def finish(self) -> vtkMRMLScalarVolumeNode | None:
        """Wait for the worker. If it made a volume, put that into the scene and return it."""
        with contextlib.closing(self.job):
            self.job.wait()
            try:
                return self._publish(self._reply())
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold mapped files, which Windows cannot delete
                raise

    def _reply(self) -> Message:
        return self.job.reply()

    def _publish(self, reply: Message) -> vtkMRMLScalarVolumeNode | None:
        return None


class Correction(Run):
    def __init__(
        self,
        source: vtkMRMLScalarVolumeNode,
        target: vtkMRMLScalarVolumeNode | None,
        settings: Settings,
        mask: np.ndarray | None = None,
        reference: vtkMRMLScalarVolumeNode | None = None,
    ) -> None:
        volume = origin.marked_volume_of(source)
        check_volumes(source, target, reference)
        if not nodes.in_scene(source):
            raise LsrError("The input volume is not in the scene. Add it to the scene first.")
        self.source: vtkMRMLScalarVolumeNode = source
        self._target, self._shape, self._affine = target, volume.voxels.shape, volume.affine
        earlier = None if reference is None else _as_it_lies_over(reference, source)
        self.job = Job({"task": "correct", "settings": settings.to_dict()}, input=volume, mask=mask, reference=earlier)

    def _publish(self, reply: Message) -> vtkMRMLScalarVolumeNode:
        if not nodes.in_scene(self.source) or nodes.voxels_of(self.source).shape != self._shape:
            raise LsrError("The input volume was deleted or resampled during the correction. Run it again.")
        corrected = self.job.exchange.volume("output")
        # Placed from where the input lies now, in case a transform was hardened meanwhile.
        to_ras = nodes.ijk_to_ras(self.source) @ np.linalg.solve(self._affine, corrected.affine).round(9)
        target = self._target if nodes.in_scene(self._target) else None
        target = output.write_volume(self.source, target, corrected.voxels, to_ras)
        output.write_account(target, Record.from_json(reply["record"]), reply["statement"], reply["map"])
        output.write_segments(target, self.job.exchange.array("marks"))
        surfaces.withdraw_surfaces(target)
        return target


class Sample(Run):
    """A generated scan with implants and a truncated field."""

    def __init__(self) -> None:
        self.job = Job({"task": "sample"})

    def _publish(self, reply: Message) -> vtkMRMLScalarVolumeNode:
        sample, node = self.job.exchange.volume("output"), vtkMRMLScalarVolumeNode()
        node.SetName(nodes.free_name("Sample CT"))
        nodes.fill_volume(node, sample.voxels, nodes.FLIP_RAS_LPS @ sample.affine)
        slicer.mrmlScene.AddNode(node)
        node.CreateDefaultDisplayNodes()
        node.GetDisplayNode().AutoWindowLevelOff()
        node.GetDisplayNode().SetWindowLevel(*SAMPLE_WINDOW_HU)
        return node


class DicomExport(Run):
    """A result as the derived series that the `lsr` command writes."""

    def __init__(self, result: vtkMRMLScalarVolumeNode, folder: str | os.PathLike[str]) -> None:
        corrected, record = origin.marked_volume_of(result, "result"), output.record_of(result)
        original = origin.original_of(result)
        if record is None or original is result or not (files := origin.dicom_files(original)):
            raise LsrError(
                "Only a result whose input was loaded from the DICOM database, and is still in the scene, can be saved "
                "as a derived series. Use Export to DICOM in the Data module."
            )
        loaded = nodes.voxels_of(original)
        placement = np.linalg.solve(nodes.affine_of(original), corrected.affine)
        across_slices = placement[:, 2], placement[2]
        same_slices = np.allclose(across_slices, (0, 0, 1, 0), atol=origin.SAME_PLACE_VOXELS)
        if not same_slices or len(loaded) != len(corrected.voxels):
            raise LsrError("The result no longer lies on its input's slices. Use Export to DICOM in the Data module.")
        request = {"files": files, "folder": str(Path(folder).absolute()), "placement": placement.round(6).tolist()}
        request |= {"task": "export", "record": record.to_json()}
        self.job = Job(request, input=loaded, output=corrected, implant=output.implant_of(result))


class Installation(Run):
    def __init__(self, requirements: Sequence[str]) -> None:
        extension = packages.torch_extension() if packages.TORCH in requirements else None
        request = {"requirements": requirements, "pins": packages.pins(), "torch_extension": extension}
        self.job = Job({"task": "install", **request})

    def _reply(self) -> Message:
        importlib.invalidate_caches()
        try:
            return self.job.reply()
        except LsrError as error:
            cause = packages.pips_cause("".join(map(self.job.printed, STREAMS))) or error
            raise LsrError(f"The packages could not be installed. {cause}") from None


def install_now(requirements: Sequence[str]) -> None:
    """Install without a question or a dialog, and print what pip prints."""
    if requirements:
        installation = Installation(requirements)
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
    if not nodes.is_scalar_volume(target) or not nodes.in_scene(target):
        raise LsrError("The output is not a grey volume in the scene. Choose one, or none to create a new volume.")


def _as_it_lies_over(reference: vtkMRMLScalarVolumeNode, source: vtkMRMLScalarVolumeNode) -> Volume:
    """The reference in the input's coordinates, so that the user's own rigid alignment is the registration's start."""
    volume, motion = origin.marked_volume_of(reference, "reference"), vtk.vtkGeneralTransform()
    transforms = slicer.vtkMRMLTransformNode
    transforms.GetTransformBetweenNodes(reference.GetParentTransformNode(), source.GetParentTransformNode(), motion)
    if not transforms.IsGeneralTransformLinear(motion, linear := vtk.vtkTransform()):
        return volume
    to_source = slicer.util.arrayFromVTKMatrix(linear.GetMatrix())
    return dataclasses.replace(volume, affine=nodes.FLIP_RAS_LPS @ to_source @ nodes.ijk_to_ras(reference), fields=None)
