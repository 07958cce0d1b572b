"""The module's kinds of work, each a job with a way into the scene, and batch mode, which needs no scene."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import slicer
import vtk
from lsr_ct.errors import LsrError
from lsr_ct.record import Record
from lsr_ct.settings import Settings
from lsr_ct.volume.volume import Volume
from slicer import vtkMRMLScalarVolumeNode

from . import handover, nodes, packages, surfaces
from .job import Job

Product = TypeVar("Product", covariant=True)

SAMPLE_WINDOW_HU = 700, 50  # width and level
USAGE_ERROR = 2
HELP = f"""In Slicer, write `help` or `help COMMAND` for --help, which Slicer's launcher takes for itself.
Put {packages.INSTALL_FLAG} before the command to install the Python packages that are missing."""


class Run(abc.ABC, Generic[Product]):
    """Work under way. The scene stays as it is until `finish`.

    Attributes:
        source: The volume without which the work is pointless.
    """

    job: Job
    source: vtkMRMLScalarVolumeNode | None = None

    def finish(self) -> Product:
        """Wait for the worker. If it made a volume, put that into the scene and return it."""
        with contextlib.closing(self.job):
            self.job.wait()
            try:
                return self._take_reply()
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold mapped files, which Windows cannot delete
                raise

    @abc.abstractmethod
    def _take_reply(self) -> Product: ...


class Correction(Run[vtkMRMLScalarVolumeNode]):
    def __init__(
        self,
        source: vtkMRMLScalarVolumeNode,
        target: vtkMRMLScalarVolumeNode | None,
        settings: Settings,
        mask: np.ndarray | None = None,
        reference: vtkMRMLScalarVolumeNode | None = None,
    ) -> None:
        volume = handover.marked_volume_of(source)
        check_volumes(source, target, reference)
        if not nodes.if_in_scene(source):
            raise LsrError("The input volume is not in the scene. Add it to the scene first.")
        self.source: vtkMRMLScalarVolumeNode = source
        self._target = target
        self._shape = volume.voxels.shape
        self._affine = volume.affine
        earlier = None if reference is None else _as_it_lies_over(reference, source)
        self.job = Job({"task": "correct", "settings": settings.to_dict()}, input=volume, mask=mask, reference=earlier)

    def _take_reply(self) -> vtkMRMLScalarVolumeNode:
        reply = self.job.reply()
        if not nodes.if_in_scene(self.source) or nodes.voxels_of(self.source).shape != self._shape:
            raise LsrError("The input volume was deleted or resampled during the correction. Run it again.")
        corrected = self._in_ras("output")
        target = handover.write_volume(self.source, nodes.if_in_scene(self._target), corrected.voxels, corrected.affine)
        handover.write_account(target, Record.from_json(reply["record"]), reply["statement"], reply["map"])
        handover.write_segments(target, {name: self._in_ras(name) for name in reply["segments"]})
        surfaces.withdraw_surfaces(target)
        return target

    def _in_ras(self, key: str) -> Volume:
        """A volume of the reply, placed from where the input lies now, in case a transform was hardened meanwhile."""
        volume = self.job.exchange.volume(key)
        to_input = np.linalg.solve(self._affine, volume.affine).round(9)
        return Volume(volume.voxels, nodes.ijk_to_ras(self.source) @ to_input)


class Sample(Run[vtkMRMLScalarVolumeNode]):
    """A generated scan with implants and a truncated field."""

    def __init__(self) -> None:
        self.job = Job({"task": "sample"})

    def _take_reply(self) -> vtkMRMLScalarVolumeNode:
        self.job.reply()
        sample = self.job.exchange.volume("output")
        node = vtkMRMLScalarVolumeNode()
        node.SetName(nodes.free_name("Sample CT"))
        nodes.fill_volume(node, sample.voxels, nodes.FLIP_RAS_LPS @ sample.affine)
        slicer.mrmlScene.AddNode(node)
        nodes.set_window(node, *SAMPLE_WINDOW_HU)
        return node


class DicomExport(Run[None]):
    """A result as the derived series that the `lsr` command writes."""

    def __init__(self, result: vtkMRMLScalarVolumeNode, folder: str | os.PathLike[str]) -> None:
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
        request = {"files": files, "folder": str(Path(folder).absolute()), "placement": placement.round(6).tolist()}
        request |= {"task": "export", "record": record.to_json()}
        self.job = Job(request, input=loaded, output=corrected, implant=handover.implant_of(result))

    def _take_reply(self) -> None:
        self.job.reply()


class Installation(Run[None]):
    def __init__(self, requirements: Sequence[str]) -> None:
        extension = packages.torch_extension() if packages.TORCH in requirements else None
        request = {"requirements": requirements, "pins": packages.pins(), "torch_extension": extension}
        self.job = Job({"task": "install", **request})

    def _take_reply(self) -> None:
        importlib.invalidate_caches()
        try:
            self.job.reply()
        except LsrError as error:
            cause = packages.pips_cause(self.job.log) or error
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
    if not nodes.is_scalar_volume(target) or not nodes.if_in_scene(target):
        raise LsrError("The output is not a grey volume in the scene. Choose one, or none to create a new volume.")


def _as_it_lies_over(reference: vtkMRMLScalarVolumeNode, source: vtkMRMLScalarVolumeNode) -> Volume:
    """The reference in the input's coordinates, so that the user's own rigid alignment is the registration's start."""
    volume = handover.marked_volume_of(reference, "reference")
    linear = vtk.vtkTransform()
    if not slicer.vtkMRMLTransformNode.IsGeneralTransformLinear(nodes.transform_between(reference, source), linear):
        return volume
    to_source = slicer.util.arrayFromVTKMatrix(linear.GetMatrix())
    return dataclasses.replace(volume, affine=nodes.FLIP_RAS_LPS @ to_source @ nodes.ijk_to_ras(reference), fields=None)


def run_command(arguments: Sequence[str]) -> int:
    """Batch mode: run `lsr` with these arguments in the worker, pass on what it prints, and return its exit code."""
    arguments = list(arguments[1:] if arguments and arguments[0] == "--" else arguments)
    try:
        if arguments[:1] == [packages.INSTALL_FLAG]:
            del arguments[0]
            install_now(packages.missing(extra=packages.FOR_THE_COMMAND))
            if not arguments:
                return 0
        asks_for_help = arguments[:1] in ([], ["help"])
        code = _relay_command([*arguments[1:], "--help"] if asks_for_help else arguments)
    except LsrError as error:
        print(f"lsr: {error}", file=sys.stderr)
        return 1
    if asks_for_help:
        print(f"\n{HELP}")
    if code == USAGE_ERROR:
        print(HELP.splitlines()[0], file=sys.stderr)
    if code == USAGE_ERROR and arguments[0] == "sinogram":
        print("Slicer removes `--geometry FILE` from its arguments. Write `--scan-geometry FILE`.", file=sys.stderr)
    return code


def _relay_command(arguments: list[str]) -> int:
    """Slicer's launcher passes no signal on. When it is terminated, we notice that our parent has changed."""
    launcher = os.getppid()
    with contextlib.closing(Job({"task": "command", "arguments": arguments})) as job:
        code = job.relay(abandoned=lambda: os.getppid() != launcher)
    if code is None:
        return 128 + signal.SIGTERM
    return code if code >= 0 else 128 - code  # killed by a signal, as a shell reports it
