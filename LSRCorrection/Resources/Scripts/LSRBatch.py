"""The `lsr` command, run through Slicer:

    Slicer --no-splash --no-main-window --python-script LSRBatch.py -- metal INPUT OUTPUT

Write `help` for the commands. Put `--install-packages` before one to install what is missing first.
"""

import sys
import traceback
from pathlib import Path

if __name__ == "__main__":
    code = 1
    try:
        sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

        from LSRCorrectionLib.logic.runs import run_command

        code = run_command(sys.argv[1:])
    except BaseException:
        traceback.print_exc()
    finally:
        sys.exit(code)  # without this Slicer would wait for ever, with no window to close
