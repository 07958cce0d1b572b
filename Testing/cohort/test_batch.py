import csv
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import distributed
import numpy as np
import pytest
import SimpleITK as sitk
from file_samples import PATIENT_ID, body, slices_of, volume_file, write_slices
from lsr_ct.cli.main import main
from lsr_ct.cohort import batch, workers
from lsr_ct.cohort.job import Outcome
from lsr_ct.cohort.summary import write_summary
from lsr_ct.io.outputs import PARTIAL_PREFIX
from lsr_ct.io.read import read_volume
from PIL import Image

QUICK = "batch metal in out --method linear --threshold 2000 --device cpu"
# A worker that stalls with a scan half written, and says so, for the test to kill it at that moment.
STALL = """
import os, pathlib, time
from lsr_ct.io import pictures
pictures.sheet = lambda *_: (pathlib.Path("stalled").touch(), time.sleep(120))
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


def listing():
    return sorted(set(os.listdir("out")) - {batch.LOCK_FILE})


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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
    write_slices(slices_of(body(), AcquisitionNumber=1) + slices_of(body(), AcquisitionNumber=2), folder / "4d")
    write_slices(slices_of(body(), 5, positions=[(0, 0, z) for z in (0, 3, 6, 90)]), folder / "in/gap")
    shutil.make_archive("in/4d", "zip", "4d")
    assert lsr(QUICK) == 1
    assert table() == {
        "4d.zip/phase-1": "unchanged",
        "4d.zip/phase-2": "unchanged",
        "a.nrrd": "corrected",
        "b.nrrd": "failed",
        "gap": "unchanged",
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


def test_a_rerun_skips_only_what_is_finished_from_the_same_settings_and_files(folder, in_process, capsys):
    def rerun(options=""):
        lsr(f"{QUICK} {options}")
        return [line.split()[1].rstrip(".") for line in capsys.readouterr().out.splitlines()[:2]]

    assert rerun() == ["corrected", "corrected"]
    written = (folder / "out/a.nrrd.lsr/corrected.nrrd").stat().st_mtime_ns
    (folder / "out/b.nrrd.lsr/corrected.nrrd").unlink()
    (folder / "in/a.nrrd").touch()
    assert rerun() == ["skipped", "corrected"]
    volume_file("in/b.nrrd", body(5))
    assert rerun() == ["skipped", "failed"]
    assert rerun("--force") == ["skipped", "unchanged"]
    assert rerun("--slices 1") == ["failed", "failed"] and "--force" in table("message")["a.nrrd"]
    assert (folder / "out/a.nrrd.lsr/corrected.nrrd").stat().st_mtime_ns == written
    assert lsr(f"{QUICK} --slices 1 --force") == 0 and table("slices_corrected")["a.nrrd"] == "1"


@pytest.mark.parametrize("header", ["p.mhd", "p.nhdr"])
def test_a_rerun_sees_new_voxels_behind_an_old_header_and_date(folder, in_process, header):
    sitk.WriteImage(sitk.GetImageFromArray(body()), f"in/{header}")
    assert lsr(QUICK) == 0
    before = os.stat("in/p.raw")
    body(seed=1).tofile("in/new")
    os.utime("in/new", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.replace("in/new", "in/p.raw")
    assert lsr(QUICK) == 1 and lsr(f"{QUICK} --force") == 0
    np.testing.assert_array_equal(read_volume(next(folder.glob("out/p.*/corrected.*"))).voxels, body(seed=1))


def test_a_rerun_removes_only_what_lsr_wrote(folder, in_process):
    write_slices(slices_of(body(metal=True)), folder / "in/ct")
    assert lsr(QUICK) == 0
    result, mine = folder / "out/ct.lsr", ["liver.seg.nrrd", "dicom/plan.dcm", "dicom/lsr-00009.dcm", "models/a.stl"]
    for name in mine:
        (result / name).parent.mkdir(exist_ok=True)
        (result / name).write_text("my work")
    (result / "sheet.png").rename(result / "figure.png")
    assert lsr(QUICK) == 0 and (result / "sheet.png").exists()
    assert lsr(f"{QUICK} --force --format nifti") == 0
    ours = ["corrected.nii.gz", "generated.nii.gz", "metal.nii.gz", "job.json", "record.json", "sheet.png"]
    assert sorted(contents(result)) == sorted([*mine, *ours, "figure.png"])

    (result / "metal.nii.gz").write_text("edited and saved under the same name")
    before = contents(result)
    assert lsr(f"{QUICK} --force --format nifti --slices 1") == 1 and contents(result) == before
    assert "metal.nii.gz is not the file that LSR wrote" in table("message")["ct"]


def test_a_replacement_that_was_cut_short_is_made_again(folder, in_process, monkeypatch):
    def replace(path, target, replace=Path.replace):
        if Path(target) == folder.resolve() / "out/a.nrrd.lsr/record.json":
            raise KeyboardInterrupt
        return replace(path, target)

    assert lsr(QUICK) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        assert lsr(f"{QUICK} --force --slices 1") == 130
    assert lsr(QUICK) == 0 and table("slices_corrected")["a.nrrd"] == "2"
    assert (read_volume("out/a.nrrd.lsr/corrected.nrrd").voxels != body(metal=True)).any((1, 2)).sum() == 2


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_rerun_keeps_what_the_table_says(folder, in_process, separator):
    def rows():
        with open("out/summary.csv", encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))

    volume_file("in/b.nrrd", body())
    assert lsr(QUICK) == 0 and table("message")["b.nrrd"]
    edited = [[note, *row] for note, row in zip(("checked by", "me; twice", "007"), rows(), strict=True)]
    with open("out/summary.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(edited)
    os.remove("in/a.nrrd")
    assert lsr(QUICK) == 0 and rows() == edited
    assert lsr(f"{QUICK} --slices 1") == 1 and table("message")["b.nrrd"].endswith(f"unchanged. {edited[2][6]}")
    assert lsr(QUICK) == 0 and rows() == edited


def test_a_second_batch_is_kept_out(folder, monkeypatch, capsys):
    def run_and_intrude(jobs):
        assert lsr(QUICK) == 1 and "Another batch" in capsys.readouterr().err
        assert not (folder / "out/summary.csv").exists()
        yield from ((job, job.run()) for job in jobs)

    monkeypatch.setattr(batch, "run_locally", run_and_intrude)
    assert lsr(QUICK) == 0


def test_results_of_version_1_are_skipped_and_replaced(folder, in_process, monkeypatch, capsys):
    shutil.rmtree("in")
    shutil.copytree(Path(__file__).parents[1] / "version_1", folder, dirs_exist_ok=True)
    for path in folder.rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))
    monkeypatch.setattr("lsr_ct.cohort.job.VERSION", "0.1.0")
    before = contents(folder / "out")
    assert lsr(QUICK) == 0 and "skipped" in capsys.readouterr().out
    assert before.items() <= contents(folder / "out").items()
    (folder / "out/a.nrrd.lsr/generated.nrrd").write_text("edited")
    assert lsr(f"{QUICK} --force --format nifti") == 0
    assert not (folder / "out/a.nrrd.lsr/corrected.nrrd").exists()
    assert (folder / "out/a.nrrd.lsr/generated.nrrd").read_text() == "edited"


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
    assert listing() == ["b.nrrd.lsr", "summary.csv"]


def test_a_cluster_finishes_after_one_of_two_workers_is_killed(folder):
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
            assert doomed.poll() is not None
        finally:
            for worker in (doomed, steady):
                worker.kill()
                worker.wait()
    assert set(table().values()) == {"corrected"}
    assert listing() == ["a.nrrd.lsr", "b.nrrd.lsr", "c.nrrd.lsr", "summary.csv"]
    first, *others = (read_volume(path).voxels for path in folder.glob("out/*/corrected.nrrd"))
    assert all((first == other).all() for other in others)


def test_a_cluster_of_another_release_or_without_workers_ends_the_run(monkeypatch, capsys):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback) as cluster:
        line = f"{QUICK} --scheduler {cluster.scheduler_address}"
        with monkeypatch.context() as patch:
            patch.setattr(workers, "VERSION", "99")
            assert lsr(line) == 1 and "Install 99 there" in capsys.readouterr().err

        def dismiss(client):
            cluster.scale(0)
            wait_until(lambda: not cluster.scheduler.workers)

        monkeypatch.setattr(workers, "_check_releases", dismiss)
        monkeypatch.setattr(workers, "LAST_WORKER_SECONDS", 0)
        assert lsr(line) == 1 and "last worker" in capsys.readouterr().err
    assert set(table().values()) == {"not run"}


def test_names_stay_text_in_a_spreadsheet(folder):
    names = ["=1+1", "-2", "@a", " +x", 'a;=cmd|"x"', 'b,"c"\nd', "007"]
    write_summary(dict.fromkeys(names, Outcome("failed")), folder / "out/summary.csv")
    assert list(table()) == ["'=1+1", "'-2", "'@a", "' +x", 'a;\'=cmd|"x"', 'b,"c"\nd', "007"]
