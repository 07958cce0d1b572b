"""How a long job tells its caller where it is."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Called with (work done, total work). An exception raised in it cancels the job."""


def silent(done: int, total: int) -> None:
    """Report to nobody."""
