"""Remove metal and truncation artifacts from CT by latent space reconstruction.

The names below load on first use, so that importing the package loads neither torch nor SimpleITK.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import LsrError as LsrError
from .record import VERSION
from .record import Record as Record
from .record import Result as Result
from .settings import Settings as Settings

if TYPE_CHECKING:
    from .api import correct_metal as correct_metal
    from .api import correct_projections as correct_projections
    from .api import correct_sinogram as correct_sinogram
    from .api import correct_truncation as correct_truncation
    from .api import read as read
    from .api import write as write
    from .tomo.backends import make_cone_projector as make_cone_projector
    from .tomo.backends import make_projector as make_projector
    from .tomo.geometry import ConeGeometry as ConeGeometry
    from .tomo.geometry import Grid as Grid
    from .tomo.geometry import Rays as Rays
    from .tomo.geometry import ScanGeometry as ScanGeometry
    from .volume.volume import Volume as Volume

__version__ = VERSION

_MODULES = {
    "correct_metal": "api",
    "correct_projections": "api",
    "correct_sinogram": "api",
    "correct_truncation": "api",
    "read": "api",
    "write": "api",
    "ConeGeometry": "tomo.geometry",
    "make_cone_projector": "tomo.backends",
    "make_projector": "tomo.backends",
    "Grid": "tomo.geometry",
    "Rays": "tomo.geometry",
    "ScanGeometry": "tomo.geometry",
    "Volume": "volume.volume",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
