"""Run jobs on a Dask cluster whose workers see the same files."""

from __future__ import annotations

from collections.abc import Generator, Sequence

from ..errors import LsrError
from .job import Job, Outcome

CONNECT_SECONDS = 10
WORKER_SECONDS = 600


def run_on_cluster(jobs: Sequence[Job], address: str) -> Generator[tuple[Job, Outcome], None, None]:
    """Yield each outcome as it arrives. The scheduler gives the scan of a lost worker to another."""
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError as error:
        raise LsrError("--scheduler needs Dask. Install LSR with its extra: pip install 'lsr-ct[dask]'.") from error
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LsrError(f"No Dask scheduler answers at {address}. Give the address that it printed.") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except TimeoutError as error:
            raise LsrError(f"The scheduler at {address} has no workers. Start one: dask worker {address}") from error
        futures = {client.submit(Job.run, job, pure=False): job for job in jobs}
        for future in as_completed(futures, loop=client.loop):
            job = futures[future]
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = Outcome("failed", "Every worker that took it died. Give the workers more memory.")
            except Exception as error:
                cause = type(error).__name__
                outcome = Outcome("failed", f"The cluster failed ({cause}). Check that it is up and has this LSR.")
            if outcome.status != "failed" and not job.folder.exists():
                outcome = Outcome("failed", "The worker's result is not visible here. Use a shared output folder.")
            yield job, outcome
