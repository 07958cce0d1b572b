"""Run jobs one after another on this computer, or on a Dask cluster whose workers see the same files."""

from __future__ import annotations

import asyncio
import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from ..errors import LsrError
from ..record import VERSION
from .job import Job, Outcome

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_SECONDS = 10
FIRST_WORKER_SECONDS = 600  # A queueing system may take this long to start one.
LAST_WORKER_SECONDS = 60  # Dask restarts a worker that has died within a few seconds.
POLL_SECONDS = 1.0
DIED = Outcome("failed", "Its process died, most often from lack of memory. Run this scan alone to see why.")


def run_locally(jobs: Sequence[Job]) -> Generator[tuple[Job, Outcome], None, None]:
    """Yield each outcome. The work is done in a second process, so a scan that kills it costs only that scan."""
    context = multiprocessing.get_context("spawn")
    waiting = deque(jobs)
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


def run_on_cluster(jobs: Sequence[Job], address: str) -> Generator[tuple[Job, Outcome], None, None]:
    """Yield each outcome as it arrives. The scheduler gives the scan of a lost worker to another."""
    try:
        from distributed import Client, wait
    except ImportError as error:
        raise LsrError("--scheduler needs Dask. Install LSR with its extra: pip install 'lsr-ct[dask]'.") from error
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LsrError(f"No Dask scheduler answers at {address}. Give the address that it printed.") from error
    with client, client.as_current():
        try:
            client.wait_for_workers(1, timeout=FIRST_WORKER_SECONDS)
        except asyncio.TimeoutError as error:
            raise LsrError(f"The scheduler at {address} has no workers. Start one: dask worker {address}") from error
        _check_releases(client)
        waiting = {client.submit(_run_in_release, job, VERSION, pure=False): job for job in jobs}
        staffed = time.monotonic()
        while waiting:
            with suppress(asyncio.TimeoutError):
                wait(list(waiting), POLL_SECONDS, "FIRST_COMPLETED")
            for future in [future for future in waiting if future.done()]:
                job = waiting.pop(future)
                yield job, _outcome(future, job)
            if not waiting or _has_workers(client):
                staffed = time.monotonic()
            elif time.monotonic() - staffed > LAST_WORKER_SECONDS:
                raise LsrError(f"The last worker of {address} has gone. Start one, and run the same command to resume.")


def _check_releases(client: Client) -> None:
    def release() -> str:  # A local function travels whole, so it runs where this module is older or absent.
        try:
            return str(__import__("lsr_ct").__version__)
        except ImportError:
            return "none"

    for worker, found in client.run(release).items():
        if found != VERSION:
            raise LsrError(f"The release of LSR on the worker {worker} is {found}. Install {VERSION} there.")


def _run_in_release(job: Job, release: str) -> Outcome:
    """A worker may join after the others were checked."""
    if release != VERSION:
        return Outcome("failed", f"Its worker has release {VERSION} of LSR. Install {release} there.")
    return job.run()


def _has_workers(client: Client) -> bool:
    try:
        return client.status == "running" and bool(client.nthreads())
    except OSError:
        return False


def _outcome(future: Future, job: Job) -> Outcome:
    from distributed import KilledWorker

    try:
        outcome = future.result(CONNECT_SECONDS)
    except KilledWorker:
        return Outcome("failed", "Every worker that took it died. Give the workers more memory.")
    except Exception as error:
        return Outcome("failed", f"The cluster failed ({type(error).__name__}). Check that it is up and has this LSR.")
    if outcome.status != "failed" and not job.folder.exists():
        return Outcome("failed", "The worker's result is not visible here. Use a shared output folder.")
    return outcome


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both processes; the first one ends this one.
    with suppress(EOFError, OSError):
        while True:
            connection.send(connection.recv().run())
