import csv
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from file_samples import PATIENT_ID, body, slices_of, volume_file, write_slices
from lsr_ct.cli.main import main
from lsr_ct.cohort import batch
from lsr_ct.cohort.job import Outcome
from lsr_ct.cohort.summary import write_summary
from lsr_ct.io.atomic import PARTIAL_PREFIX
from lsr_ct.io.pictures import before_and_after
from lsr_ct.io.read import read_volume
from lsr_ct.record import Record
from lsr_ct.result import Result
from lsr_ct.settings import Settings
from lsr_ct.volume.volume import Volume
from PIL import Image

QUICK = "batch metal in out --method linear --threshold 2000 --device cpu"
# A worker that stalls with a scan half written, and says so, for the test to kill it at that moment.
STALL = """
import os, pathlib, time
from lsr_ct.io import pictures
pictures.write_sheet = lambda *_: (pathlib.Path("stalled").touch(), time.sleep(120))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        volume_file(f"in/{name}.nrrd")
    return tmp_path


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(batch, "run_locally", lambda jobs: ((job, job.run()) for job in jobs))


def lsr(line):
    return main(line.split())


def table(column="status"):
    with open("out/summary.csv", encoding="utf-8-sig", newline="") as file:
        return {row["scan"].removesuffix(".lsr"): row[column] for row in csv.DictReader(file)}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_mixed_cohort(folder, in_process, capsys):
    (folder / "in/b.nrrd").write_text("broken")
    volume_file("in/site/clean.nii.gz", body())
    volume_file("in/site/clean.seg.nrrd", np.ones((4, 48, 48), np.uint8))
    write_slices(slices_of(body(metal=True)), folder / "in/é/ct")
    write_slices(slices_of(body(), 3) + slices_of(body(), 4), folder / "in/é/two")
    assert lsr(QUICK) == 1
    assert table() == {
        "a.nrrd": "corrected",
        "b.nrrd": "failed",
        "site/clean.nii.gz": "unchanged",
        "é/ct": "corrected",
        "é/two/series-3": "unchanged",
        "é/two/series-4": "unchanged",
    }
    assert "damaged" in table("message")["b.nrrd"] and table("slices_corrected")["é/ct"] == "2"
    assert not (folder / "out/b.nrrd.lsr").exists()
    assert (read_volume("out/é/ct.lsr/dicom").voxels != body(metal=True)).any()
    np.testing.assert_array_equal(read_volume("out/site/clean.nii.gz.lsr/corrected.nii.gz").voxels, body())
    with Image.open("out/a.nrrd.lsr/sheet.png") as sheet:
        assert sheet.size == (5 * 388 - 4, 3 * 408)
    reports = [path.read_text(encoding="utf-8") for path in folder.glob("out/**/*") if path.suffix in (".json", ".csv")]
    assert not any(word in text for text in (*reports, *capsys.readouterr()) for word in (PATIENT_ID, "ller"))


def test_a_rerun_skips_only_what_is_finished_from_the_same_settings_and_files(folder, in_process):
    assert lsr(QUICK) == 0
    written = (folder / "out/a.nrrd.lsr/corrected.nrrd").stat().st_mtime_ns
    (folder / "out/b.nrrd.lsr/corrected.nrrd").unlink()
    assert lsr(QUICK) == 0 and table() == {"a.nrrd": "skipped", "b.nrrd": "corrected"}
    volume_file("in/b.nrrd", body(5))
    assert lsr(QUICK) == 1 and table() == {"a.nrrd": "skipped", "b.nrrd": "failed"}
    assert lsr(f"{QUICK} --force") == 0 and table() == {"a.nrrd": "skipped", "b.nrrd": "unchanged"}
    assert lsr(f"{QUICK} --slices 1") == 1 and "--force" in table("message")["a.nrrd"]
    assert (folder / "out/a.nrrd.lsr/corrected.nrrd").stat().st_mtime_ns == written
    assert lsr(f"{QUICK} --slices 1 --force") == 0 and table("slices_corrected")["a.nrrd"] == "1"


def test_what_is_not_ours_is_never_replaced(folder, in_process):
    assert lsr("batch metal in in/out") == lsr("batch metal in .") == 1
    shutil.copytree("in", "out/a.nrrd.lsr")
    assert lsr(f"{QUICK} --force") == 1 and sorted(os.listdir("out/a.nrrd.lsr")) == ["a.nrrd", "b.nrrd"]
    (folder / "out/summary.csv").write_text("mine")
    assert lsr(f"{QUICK} --force") == 1 and (folder / "out/summary.csv").read_text() == "mine"


def test_a_killed_process_costs_one_scan_and_leaves_nothing_of_it(folder):
    def kill():
        wait_until(lambda: any(folder.glob(f"out/{PARTIAL_PREFIX}*/a.nrrd.lsr")))
        multiprocessing.active_children()[0].kill()

    threading.Thread(target=kill, daemon=True).start()
    assert lsr(QUICK) == 1
    assert table() == {"a.nrrd": "failed", "b.nrrd": "corrected"}
    assert sorted(os.listdir("out")) == ["b.nrrd.lsr", "summary.csv"]


def test_a_cluster_finishes_after_one_of_two_workers_is_killed(folder):
    distributed = pytest.importorskip("distributed")
    volume_file("in/c.nrrd")
    (folder / "stall.py").write_text(STALL)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, protocol="tcp://", **loopback) as cluster:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--nthreads=1"]
        command += ["--no-nanny", "--no-dashboard", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
        doomed, steady = subprocess.Popen([*command, "--preload=stall.py"]), subprocess.Popen(command)
        try:
            wait_until(lambda: len(cluster.scheduler.workers) == 2)
            threading.Thread(
                target=lambda: (wait_until((folder / "stalled").exists), doomed.kill()), daemon=True
            ).start()
            assert lsr(f"{QUICK} --scheduler {cluster.scheduler_address}") == 0
            assert doomed.poll() == -9
        finally:
            for worker in (doomed, steady):
                worker.kill()
                worker.wait()
    assert set(table().values()) == {"corrected"}
    assert sorted(os.listdir("out")) == ["a.nrrd.lsr", "b.nrrd.lsr", "c.nrrd.lsr", "summary.csv"]
    first, *others = (read_volume(path).voxels for path in folder.glob("out/*/corrected.nrrd"))
    assert all((first == other).all() for other in others)


def test_names_stay_text_in_a_spreadsheet(folder):
    names = ["=1+1", "-2", "@a", " +x", 'a;=cmd|"x"', 'b,"c"\nd', "007"]
    write_summary(dict.fromkeys(names, Outcome("failed")), folder / "out/summary.csv")
    assert list(table()) == ["'=1+1", "'-2", "'@a", "' +x", 'a;\'=cmd|"x"', 'b,"c"\nd', "007"]


def test_the_sheet_puts_the_scan_where_it_lies_in_an_extended_field():
    scan = Volume(body()[:, ::-1], np.diag([2.0, -2, 3, 1]))
    affine = scan.affine.copy()
    affine[:, 3] = affine @ (-7, -2, 0, 1)
    wider = Volume(np.pad(scan.voxels, [(0, 0), (2, 5), (7, 1)], constant_values=-1000), affine)
    (before, *_, difference), _ = before_and_after(
        scan, Result(volume=wider, generated=wider, record=Record(settings=Settings()))
    )
    np.testing.assert_array_equal(before.values[5:-2, 7:-1], body()[2])
    assert not difference.values.any()
