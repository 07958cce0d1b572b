"""Metal artifact reduction, for every geometry. `segmentation` imports no torch, so that Slicer can preview with it."""
