"""The Slicer side of LSR. Only `logic.worker`, which runs in a child process, ever reaches torch."""

import sys
from pathlib import Path

MODULE_FOLDER = Path(__file__).resolve().parent.parent

# Slicer appends the module's folder, so an `lsr-ct` of another release, installed with pip, would win over our own.
sys.path.insert(0, str(MODULE_FOLDER))
