# The `vtk` module has no types of its own. These are the typed modules behind the names that the extension uses.
# mypy: disable-error-code="no-redef"
from vtkmodules.util.misc import calldata_type as calldata_type
from vtkmodules.vtkCommonCore import *  # noqa: F403
from vtkmodules.vtkCommonDataModel import *  # noqa: F403
from vtkmodules.vtkCommonMath import *  # noqa: F403
from vtkmodules.vtkCommonTransforms import *  # noqa: F403
from vtkmodules.vtkFiltersCore import *  # noqa: F403
from vtkmodules.vtkFiltersGeneral import *  # noqa: F403
