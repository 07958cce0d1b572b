"""Put a failure into one line."""

from __future__ import annotations

from ..errors import COMMAND_STEPS, LsrError, worded

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "failed to allocate", "bad_alloc")


def explain(error: BaseException) -> str | None:
    """The cause and the next step, or `None` if the failure is a fault of the program."""
    text = " ".join(str(error).split())
    if isinstance(error, LsrError):
        return " ".join(worded(error, COMMAND_STEPS).split())
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(map(text.lower().count, OUT_OF_MEMORY))
    ):
        if "CUDA" in text:
            return "The graphics card ran out of memory. Close other programs that use it, or pass --device cpu."
        return "The computer ran out of memory. Close other programs, or split the scan along its axis."
    if isinstance(error, OSError):
        return (
            f"{error.strerror or text}{f': {error.filename}' if error.filename else ''}. Check the path and the disk."
        )
    return None
