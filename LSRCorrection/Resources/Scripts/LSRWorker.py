"""The child process in which the LSR Correction module runs its engine. The module starts it; users do not."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[:0] = filter(None, [os.environ.get("LSR_EXTRA_PACKAGES"), str(Path(__file__).resolve().parents[2])])

    from LSRCorrectionLib.worker import main

    code = main(sys.argv[1:])
    if sys.argv[1] == "job":
        os._exit(code)  # every file is closed, and unloading torch would keep the user waiting
    sys.exit(code)
