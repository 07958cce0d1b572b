"""Every way for a worker to end. The `temporary` fixture checks that no copy of the scan stays behind."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from lsr_ct.errors import LsrError
from lsr_ct.settings import Settings
from slicer_tests import scenes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def start(temporary):
    from LSRCorrectionLib.logic.runs import start_correction

    run = start_correction(scenes.add(scenes.sample()), None, Settings(metal=True))
    scenes.until(lambda: len(scenes.workers(temporary)) == 2)
    return run


def is_serving(process):
    """Whether the worker has got as far as loading the engine."""
    with open(f"/proc/{process}/maps", "rb") as libraries:
        return b"libtorch" in libraries.read()


def test_the_scan_is_private_and_closing_ends_the_launchers_child(scene, temporary):
    run = start(temporary)
    assert run.job.exchange.folder.stat().st_mode & 0o077 == 0
    os.kill(scenes.workers(temporary)[1], signal.SIGSTOP)  # so that it cannot end by itself
    run.job.close()
    scenes.until(lambda: not scenes.workers(temporary), seconds=1)


@pytest.mark.parametrize(("ending", "words"), [(signal.SIGSEGV, "Segmentation fault"), (signal.SIGKILL, "memory")])
def test_a_crash_is_named_and_changes_nothing(scene, temporary, log, ending, words):
    run = start(temporary)
    interpreter = scenes.workers(temporary)[1]
    scenes.until(lambda: is_serving(interpreter))
    os.kill(interpreter, ending)
    with pytest.raises(LsrError, match=f"stopped unexpectedly.*{words}"):
        run.finish()
    log.clear()
    assert scenes.names() == ["CT"]


def test_running_out_of_memory_is_named():
    import torch
    from LSRCorrectionLib.logic.worker import diagnose

    for allocate in (np.empty, torch.empty):
        with pytest.raises((MemoryError, RuntimeError)) as caught:
            allocate(2**55)
        assert str(diagnose(caught.value)).startswith("The computer ran out of memory")


def test_bytes_that_are_no_text_do_not_hide_the_failure(logic, tmp_path, log):
    from slicer_tests.stand_ins.staging import write_launcher

    write_launcher(tmp_path / "Slicer bin", before=r"printf 'Zugriff verweigert f\374r Python\n'; exit 5")
    with pytest.raises(LsrError, match="exit code 5: Zugriff verweigert"):
        logic.loadSample()
    assert "Zugriff verweigert" in log.pop()
    assert scenes.names() == []


ABANDON = """
import os, sys
sys.path.append(sys.argv[1])
from LSRCorrectionLib.logic.job import Job
job = Job.start("sample", {})
print(flush=True)
sys.stdin.read() or (sys.exit if sys.argv[2] == "quits" else os._exit)(0)
"""


@pytest.mark.parametrize("ending", ["quits", "dies"])
def test_the_worker_and_its_folder_end_with_slicer(staged, temporary, ending):
    environment = {**os.environ, "TMPDIR": str(temporary)}
    command = [sys.executable, "-c", ABANDON, staged, ending]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as application:
        application.stdout.readline()
        assert list(temporary.glob("lsr-*"))
    scenes.until(lambda: not scenes.workers(temporary))


def test_time_left_follows_the_pace_and_ignores_start_up(tmp_path, monkeypatch):
    from LSRCorrectionLib.logic.job import Exchange

    exchange = Exchange(tmp_path)
    seen = [exchange.progress()]
    for now, done in ((100, 0), (110, 1), (130, 3)):
        with monkeypatch.context() as clock:
            clock.setattr(time, "monotonic", lambda now=now: now)
            exchange.report(done, 4)
        seen.append(exchange.progress())
    assert seen == [(None, None), (0, None), (0.25, 30), (0.75, 10)]
