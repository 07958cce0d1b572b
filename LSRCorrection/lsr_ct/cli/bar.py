"""The progress bar."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..record import Progress

LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Yield a `Progress` that draws on standard error if that is a terminal, and clears its line at the end."""
    from tqdm import tqdm

    with tqdm(
        desc=label,
        total=1,
        bar_format=LAYOUT,
        disable=None,
        leave=False,
        smoothing=0.1,
        miniters=1,
        mininterval=REDRAW_SECONDS,
    ) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
