"""Registers the LSR Correction module.

Slicer runs this file at every start and drops the module if an import fails, so the rest is imported on first use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import slicer
from slicer.i18n import tr as _
from slicer.i18n import translate
from slicer.ScriptedLoadableModule import (
    ScriptedLoadableModule,
    ScriptedLoadableModuleLogic,
    ScriptedLoadableModuleTest,
    ScriptedLoadableModuleWidget,
)

if TYPE_CHECKING:
    import os

    from lsr_ct.record import Record
    from LSRCorrectionLib.ui.panel import Panel
    from LSRCorrectionLib.ui.widgets import Form
    from slicer import qSlicerScriptedLoadableModule, vtkMRMLModelNode, vtkMRMLScalarVolumeNode, vtkMRMLSegmentationNode


class LSRCorrection(ScriptedLoadableModule):
    def __init__(self, parent: qSlicerScriptedLoadableModule) -> None:
        ScriptedLoadableModule.__init__(self, parent)
        self.parent.title = _("LSR Correction")
        self.parent.categories = [translate("qSlicerAbstractCoreModule", "Filtering")]
        self.parent.dependencies = ["Segmentations", "Volumes"]
        self.parent.contributors = ["The LSR contributors"]
        self.parent.helpText = _(
            "Removes metal and truncation artifacts from a CT volume, without raw data. Select a CT and press Apply. "
            "Part of the result is generated, not measured: compare it with the original, and do not use it for "
            "diagnosis."
        )
        self.parent.acknowledgementText = _(
            "After Kabelac et al., Latent space reconstruction for missing data problems in CT, Medical Physics 2025, "
            '<a href="https://doi.org/10.1002/mp.17910">doi 10.1002/mp.17910</a>.'
        )
        slicer.app.connect("startupCompleted()", self.onStartupCompleted)

    def onStartupCompleted(self) -> None:
        from LSRCorrectionLib.ui.views import open_version_1_scenes

        open_version_1_scenes()
        if hasattr(slicer.modules, "sampledata"):
            import SampleData

            SampleData.SampleDataLogic.registerCustomSampleDataSource(
                category="LSR",
                sampleName="LSRSampleCT",
                uris=[],
                fileNames=[],
                thumbnailFileName=self.resourcePath("Icons/LSRCorrection.png"),
                customDownloader=self.generateSample,
            )

    def generateSample(self, source: object) -> None:
        slicer.util.selectModule(self.moduleName)
        slicer.util.getModuleWidget(self.moduleName).panel.on_sample()


class LSRCorrectionWidget(ScriptedLoadableModuleWidget):
    panel: Panel | None = None

    def setup(self) -> None:
        from LSRCorrectionLib.ui.panel import Panel

        ScriptedLoadableModuleWidget.setup(self)
        form = slicer.util.loadUI(self.resourcePath("UI/LSRCorrection.ui"))
        self.layout.addWidget(form)
        self.ui = cast("Form", slicer.util.childWidgetVariables(form))
        self.logic = LSRCorrectionLogic()
        self.panel = Panel(self.ui, self.logic.getParameterNode)
        if self.parent.isEntered:  # Reload calls setup, but not enter
            self.panel.enter()

    def enter(self) -> None:
        if self.panel:
            self.panel.enter()

    def exit(self) -> None:
        if self.panel:
            self.panel.exit()

    def cleanup(self) -> None:
        if self.panel:
            self.panel.cleanup()


class LSRCorrectionLogic(ScriptedLoadableModuleLogic):
    """For the console and for scripts: each call blocks, opens no dialog, and raises `LsrError` if it fails.

    Further keyword arguments are fields of `lsr_ct.settings.Settings`, such as `slices=(10, 20)` or `method="nmar"`.
    """

    def correctMetal(
        self,
        inputVolume: vtkMRMLScalarVolumeNode,
        outputVolume: vtkMRMLScalarVolumeNode | None = None,
        thresholdHU: float | None = None,
        *,
        segmentation: vtkMRMLSegmentationNode | None = None,
        segmentID: str = "",
        **settings: Any,
    ) -> vtkMRMLScalarVolumeNode:
        """Remove metal artifacts and return the output volume, a new one unless `outputVolume` is given.

        The metal is `segmentID` of `segmentation`, or every voxel from `thresholdHU` up, or else what the engine finds.
        """
        settings = dict(metal=True, threshold_hu=thresholdHU, **settings)
        return self._correct(inputVolume, outputVolume, None, segmentation, segmentID, **settings)

    def correctTruncation(
        self,
        inputVolume: vtkMRMLScalarVolumeNode,
        outputVolume: vtkMRMLScalarVolumeNode | None = None,
        fomRadiusMm: float | None = None,
        fovMm: float | None = None,
        alsoMetal: bool = False,
        *,
        referenceVolume: vtkMRMLScalarVolumeNode | None = None,
        **settings: Any,
    ) -> vtkMRMLScalarVolumeNode:
        """Remove truncation artifacts, extend the field to `fovMm` or as the patient needs, and return the output.

        With `referenceVolume`, an earlier and complete scan of the patient, the anatomy outside is copied from that.
        """
        settings = dict(truncation=True, metal=alsoMetal, fom_radius_mm=fomRadiusMm, fov_mm=fovMm, **settings)
        return self._correct(inputVolume, outputVolume, referenceVolume, **settings)

    def makeSurfaces(
        self, outputVolume: vtkMRMLScalarVolumeNode, boneHU: float | None = None
    ) -> list[vtkMRMLModelNode]:
        """Return a model of a result's bone, and one of its implant if it has any."""
        from LSRCorrectionLib.logic.surfaces import BONE_HU, make_surfaces

        return make_surfaces(outputVolume, BONE_HU if boneHU is None else boneHU)

    def saveAsDICOM(self, outputVolume: vtkMRMLScalarVolumeNode, folder: str | os.PathLike[str]) -> None:
        """Write a result into a new or empty folder, as a series derived from its input in the DICOM database."""
        from LSRCorrectionLib.logic.runs import start_export

        start_export(outputVolume, folder).finish()

    def loadSample(self) -> vtkMRMLScalarVolumeNode:
        """Generate a scan with implants and a truncated field. It needs no download."""
        from LSRCorrectionLib.logic.runs import start_sample

        return start_sample().finish()

    def getRecord(self, outputVolume: vtkMRMLScalarVolumeNode) -> Record | None:
        """The account of the run that made a volume."""
        from LSRCorrectionLib.logic.handover import record_of

        return record_of(outputVolume)

    def installPackages(self, projector: str = "torch") -> None:
        """Install the Python packages that are missing, without asking."""
        from LSRCorrectionLib.logic import packages, runs

        runs.install_now(packages.missing(projector))

    def getBatchScriptPath(self) -> str:
        from LSRCorrectionLib import MODULE_FOLDER

        return str(MODULE_FOLDER / "Resources" / "Scripts" / "LSRBatch.py")

    def _correct(
        self,
        source: vtkMRMLScalarVolumeNode,
        target: vtkMRMLScalarVolumeNode | None,
        reference: vtkMRMLScalarVolumeNode | None,
        segmentation: vtkMRMLSegmentationNode | None = None,
        segmentID: str = "",
        **settings: Any,
    ) -> vtkMRMLScalarVolumeNode:
        from LSRCorrectionLib.logic import nodes, runs, segments  # isort: skip  (puts our own engine first on the path)
        from lsr_ct.settings import Settings

        nodes.voxels_of(source)
        mask = None if segmentation is None else segments.read_metal(segmentation, segmentID, source)
        return runs.start_correction(source, target, Settings.from_dict(settings), mask, reference).finish()


class LSRCorrectionTest(ScriptedLoadableModuleTest):
    """The check behind Reload and Test. It needs no download and leaves the user's scene as it found it."""

    def runTest(self) -> None:
        self.test_correctsTheSample()

    def test_correctsTheSample(self) -> None:
        from LSRCorrectionLib.logic import handover, nodes, packages

        if absent := packages.missing():
            self.skipTest(f"Missing packages: {', '.join(absent)}. Press Apply once to install them.")
        self.delayDisplay("Generating and correcting the sample")
        logic = LSRCorrectionLogic()
        middle = 2
        source = logic.loadSample()
        made: list[slicer.vtkMRMLDisplayableNode | None] = [source]
        try:
            before = nodes.voxels_of(source).copy()
            result = logic.correctTruncation(source, fovMm=420, alsoMetal=True, slices=(middle, middle))
            implant = nodes.referenced(result, handover.IMPLANT_ROLE, slicer.vtkMRMLSegmentationNode)
            made += [result, handover.region_of(result), implant]
            after = nodes.voxels_of(result)
            record = logic.getRecord(result)
            self.assertTrue((nodes.voxels_of(source) == before).all(), "the input was changed")
            self.assertEqual(record and {entry.task for entry in record.slices}, {"metal", "truncation"})
            self.assertGreater(after[middle].max(), 2500, "the implant was not put back")
            tissue_before, tissue_after = (int((voxels[middle] > -300).sum()) for voxels in (before, after))
            self.assertGreater(tissue_after, 1.05 * tissue_before, "no anatomy was added outside the field")
            self.assertNotIn(None, made, "the outline or the implant is missing")
        finally:
            for node in made:
                nodes.remove(node)
        self.delayDisplay("Test passed")
