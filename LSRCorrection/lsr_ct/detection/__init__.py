"""Find the metal and the field of measurement. Nothing here imports torch, so Slicer can preview with it."""
