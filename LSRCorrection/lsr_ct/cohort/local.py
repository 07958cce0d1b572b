"""Run jobs one after another on this computer."""

from __future__ import annotations

import multiprocessing
import signal
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from .job import Job, Outcome

DIED = Outcome("failed", "Its process died, most often from lack of memory. Run this scan alone to see why.")


def run_locally(jobs: Sequence[Job]) -> Generator[tuple[Job, Outcome], None, None]:
    """Yield each outcome. The work is done in a second process, so a scan that kills it costs only that scan."""
    context, waiting = multiprocessing.get_context("spawn"), deque(jobs)
    while waiting:
        ours, theirs = context.Pipe()
        worker = context.Process(target=_serve, args=(theirs,), daemon=True)
        worker.start()
        theirs.close()
        try:
            while waiting:
                job = waiting.popleft()
                ours.send(job)
                yield job, ours.recv()
        except (EOFError, OSError):
            yield job, DIED
        finally:
            worker.kill()
            worker.join()
            ours.close()


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both processes; the first one ends this one.
    with suppress(EOFError, OSError):
        while True:
            connection.send(connection.recv().run())
