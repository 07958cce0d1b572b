"""Truncation correction. `field` imports no torch, so that Slicer can preview with it."""
