"""Run the scenarios inside the application, whose Python needs pytest. Further arguments go to pytest.

Slicer --testing --additional-module-path LSRCorrection --python-script Testing/slicer_tests/in_slicer.py
"""

import sys
import traceback
from pathlib import Path

HERE = Path(__file__).resolve().parent
SCENARIOS = "ui", "test_console.py"

if __name__ == "__main__":
    code = 1
    try:
        import pytest

        # Slicer's streams have no file descriptors.
        options = ["--capture=sys", "-p", "no:faulthandler", "-p", "no:cacheprovider", f"--confcutdir={HERE}"]
        chosen = [argument for argument in sys.argv[1:] if argument != "--"]
        code = int(pytest.main([*options, "--color=no", *chosen, *(str(HERE / name) for name in SCENARIOS)]))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.exit(code)
