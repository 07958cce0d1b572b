"""Registers the LSR Correction module.

Slicer runs this file at every start and drops the module if an import fails, so the rest is imported on first use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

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
    from LSRCorrectionLib.nodes import Node
    from LSRCorrectionLib.panel import Panel


class LSRCorrection(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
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
            "doi 10.1002/mp.17910."
        )
        slicer.app.connect("startupCompleted()", self.onStartupCompleted)

    def onStartupCompleted(self) -> None:
        from LSRCorrectionLib.layouts import register_layouts

        register_layouts()  # a saved scene may name one before the panel is ever opened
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
        from LSRCorrectionLib.panel import Panel

        ScriptedLoadableModuleWidget.setup(self)
        form = slicer.util.loadUI(self.resourcePath("UI/LSRCorrection.ui"))
        self.layout.addWidget(form)
        self.ui = slicer.util.childWidgetVariables(form)
        self.logic = LSRCorrectionLogic()
        self.panel = Panel(self.ui, self.logic)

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
        inputVolume: Node,
        outputVolume: Node = None,
        thresholdHU: float | None = None,
        *,
        segmentation: Node = None,
        segmentID: str = "",
        **settings: Any,
    ) -> Node:
        """Remove metal artifacts and return the output volume, a new one unless `outputVolume` is given.

        The metal is the given segment, or every voxel from `thresholdHU` up, or else what the engine finds.
        """
        from LSRCorrectionLib import nodes, segments

        nodes.voxels_of(inputVolume)
        mask = None if segmentation is None else segments.read_segment(segmentation, segmentID, inputVolume)
        return self._correct(inputVolume, outputVolume, mask, metal=True, threshold_hu=thresholdHU, **settings)

    def correctTruncation(
        self,
        inputVolume: Node,
        outputVolume: Node = None,
        fomRadiusMm: float | None = None,
        fovMm: float = 500,
        alsoMetal: bool = False,
        **settings: Any,
    ) -> Node:
        """Remove truncation artifacts, extend the field to `fovMm` and return the output volume."""
        settings = dict(truncation=True, metal=alsoMetal, fom_radius_mm=fomRadiusMm, fov_mm=fovMm, **settings)
        return self._correct(inputVolume, outputVolume, None, **settings)

    def loadSample(self) -> Node:
        """Generate a scan with implants and a truncated field. It needs no download."""
        from LSRCorrectionLib.runs import Sample

        return Sample().finish()

    def getRecord(self, outputVolume: Node) -> Any:
        """The `lsr_ct.record.Record` of the run that made a volume, or `None`."""
        from LSRCorrectionLib.output import record_of

        return record_of(outputVolume)

    def installPackages(self, projector: str = "torch") -> None:
        """Install the Python packages that are missing, without asking."""
        from LSRCorrectionLib import packages

        packages.install(packages.missing(projector))

    def getBatchScriptPath(self) -> str:
        from LSRCorrectionLib import MODULE_FOLDER

        return str(MODULE_FOLDER / "Resources" / "Scripts" / "LSRBatch.py")

    def _correct(self, source: Node, target: Node, mask: Any, **settings: Any) -> Node:
        from LSRCorrectionLib.runs import Correction, settings_from

        return Correction(source, target, settings_from(settings), mask).finish()


class LSRCorrectionTest(ScriptedLoadableModuleTest):
    def runTest(self) -> None:
        self.test_correctsTheSample()

    def test_correctsTheSample(self) -> None:
        from LSRCorrectionLib.selftest import check_sample

        self.delayDisplay("Generating and correcting the sample")
        check_sample(self, LSRCorrectionLogic())
        self.delayDisplay("Test passed")
