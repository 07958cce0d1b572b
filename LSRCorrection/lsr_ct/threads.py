"""How the engine's threads behave when other programs want the processor too."""

import os


def wait_briefly() -> None:
    """Keep idle threads from spinning for long, which halves the speed on a busy machine. Call before torch loads."""
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
