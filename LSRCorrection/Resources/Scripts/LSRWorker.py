"""The child process in which the LSR Correction module runs its engine. The module starts it; users do not."""

import gc
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[:0] = filter(None, [os.environ.get("LSR_EXTRA_PACKAGES"), str(Path(__file__).resolve().parents[2])])

    from LSRCorrectionLib.logic.worker import main

    code = main(sys.argv[1])
    gc.freeze()  # collecting torch's objects on the way out would keep the user waiting
    sys.exit(code)
