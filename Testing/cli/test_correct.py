import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from file_samples import PATIENT_ID, body, outside_field, slices_of, volume_file, write_slices
from lsr_ct.cli.main import build_parser, main
from lsr_ct.cli.options import progress_bar, settings_from
from lsr_ct.io.read import read_volume
from lsr_ct.pipelines import volume as correction
from lsr_ct.record import VERSION, Record
from lsr_ct.settings import Settings

QUICK = "--method linear --device cpu"
STOP_WHILE_WRITING = """
import os, sys, time, SimpleITK
from lsr_ct.cli.main import run
write, number = SimpleITK.WriteImage, int(sys.argv.pop())
SimpleITK.WriteImage = lambda *a, **k: (write(*a, **k), os.kill(os.getpid(), number), time.sleep(30))
run()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    volume_file("in.nrrd")
    write_slices(slices_of(body(metal=True)), tmp_path / "dicom")
    return tmp_path


def lsr(line):
    return main(line.split())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_version(capsys):
    assert lsr("--version") == 0
    assert capsys.readouterr().out == f"lsr {VERSION}\n"


@pytest.mark.parametrize("command", ["metal", "truncation", "sinogram", "batch", "batch metal", "batch truncation"])
def test_help_shows_examples_that_parse(capsys, command):
    assert lsr(f"{command} --help") == 0
    examples = capsys.readouterr().out.rpartition("\nexample")[2].splitlines()[1:]
    assert examples
    for example in examples:
        assert example.strip().startswith(f"lsr {command}") and build_parser().parse_args(example.split()[1:])


def test_the_parser_imports_nothing_heavy():
    code = "import sys; from lsr_ct.cli.main import build_parser; build_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "SimpleITK", "pydicom", "scipy", "matplotlib", "distributed"} & set(loaded)


def test_every_setting_has_an_option():
    line = """truncation a b --metal --threshold 2000 --fom-radius 90 --fom-centre -3 4.5 --fov 400 --slices 2:7
        --air -900 --water 10 --method adt --recipe paper --start random --steps 3 --seed 5 --device cpu
        --projector astra --model m --refiner r --size 64 --inside keep"""
    given = settings_from(build_parser().parse_args(line.split()))
    assert (given.fom_centre_mm, given.slices, given.air, given.threshold_hu) == ((-3, 4.5), (2, 7), -900, 2000)
    assert [f.name for f in dataclasses.fields(given) if getattr(given, f.name) == f.default] == ["filter"]
    arguments = build_parser().parse_args(["sinogram", "a", "b", "--scan-geometry", "g", "--filter", "hann"])
    assert settings_from(arguments) == Settings(filter="hann")


def test_metal_writes_the_volume_the_map_and_the_record(folder, capsys):
    assert lsr(f"metal dicom new/out.nii.gz --generated map.nrrd --record r.json --threshold 2000 {QUICK}") == 0
    before, after, generated = (read_volume(path) for path in ("dicom", "new/out.nii.gz", "map.nrrd"))
    np.testing.assert_allclose(after.affine, before.affine)
    assert (after.voxels != before.voxels).any((1, 2)).tolist() == [False, True, True, False]
    assert generated.voxels.any((1, 2)).tolist() == [False, True, True, False]
    record, said = (folder / "r.json").read_text(), "".join(capsys.readouterr())
    assert Record.from_json(record).slices_changed == 2 and "Corrected 2 slices on cpu" in said
    assert PATIENT_ID not in record + said and "ller" not in record + said


def test_a_mask_says_what_is_metal():
    marked = np.zeros((4, 48, 48), np.uint8)
    marked[3, 20:23, 20:23] = 1
    volume_file("mask.nrrd", marked)
    assert lsr(f"metal in.nrrd out.nrrd --mask mask.nrrd {QUICK}") == 0
    assert (read_volume("out.nrrd").voxels != body(metal=True)).any((1, 2)).tolist() == [False, False, False, True]


@pytest.mark.parametrize(("fill", "dtype"), [(-2000, "i2"), (-32768, "i2"), (-3024, "f4")])
def test_padding_and_an_extended_scale_come_back(fill, dtype):
    hu = np.where(outside_field(), fill, np.where(body(metal=True) > 3000, 30000, body())).astype(dtype)
    volume_file("padded.nrrd", hu)
    assert lsr(f"metal padded.nrrd out.nrrd --threshold 3000 {QUICK}") == 0
    after, kept = read_volume("out.nrrd").voxels, (hu == fill) | (hu == 30000)
    assert after.dtype == dtype and (after != hu).any()
    np.testing.assert_array_equal(after[kept], hu[kept])


def test_calibrated_values_are_mapped_back():
    volume_file("grey.nrrd", (body(metal=True) * 2 + 5000).astype(np.uint16))
    assert lsr(f"metal grey.nrrd grey-out.nrrd --air 3000 --water 5000 --threshold 2000 {QUICK}") == 0
    assert lsr(f"metal in.nrrd out.nrrd --threshold 2000 {QUICK}") == 0
    grey, hu = read_volume("grey-out.nrrd").voxels, read_volume("out.nrrd").voxels
    assert grey.dtype == np.uint16
    np.testing.assert_allclose(grey, hu * 2 + 5000, atol=2)


def test_truncation_to_dicom_and_again_with_force(folder):
    write_slices(slices_of(body(2)[:, 12:36, 12:36], PixelSpacing=[8, 8]), folder / "cut")
    assert lsr("truncation cut out --fov 400 --steps 0 --device cpu") == 0
    assert read_volume("out").voxels.shape == (2, 50, 50)
    assert lsr(f"metal dicom out {QUICK}") == 1
    assert lsr(f"metal dicom out --force {QUICK}") == 0
    assert sorted(os.listdir("out")) == [*(f"lsr-0000{number}.dcm" for number in (1, 2, 3, 4)), "structures"]
    (folder / "out/structures/lsr-structures.dcm").write_bytes((folder / "dicom/IM000").read_bytes())
    assert lsr(f"metal dicom out --force {QUICK}") == 1


def test_sinogram(folder, capsys):
    offsets = (np.arange(64) - 31.5) * 6
    sinogram = np.tile(0.04 * np.sqrt(np.maximum(120**2 - offsets**2, 0)), (180, 1)).astype("f4")
    measured = abs(offsets) < 90
    np.save("s.npy", sinogram * measured)
    np.save("m.npy", measured)
    geometry = {"beam": "parallel", "views": 180, "arc_deg": 180, "bin_mm": 6, "slice_mm": 2, "mu_water_per_mm": 0.02}
    (folder / "g.json").write_text(json.dumps(geometry))
    line = "sinogram s.npy out.mha --geometry g.json --measured m.npy --size 40 --fov 320 --method water-cylinder"
    assert lsr(f"{line} --completed s.npy --force") == 1
    assert lsr(f"{line} --completed full.npy") == 0
    volume, full = read_volume("out.mha"), np.load("full.npy")
    assert volume.voxels.shape == (1, 40, 40) and volume.spacing.tolist() == [8, 8, 2]
    assert abs(volume.voxels[0, 15:25, 15:25].mean()) < 60
    np.testing.assert_allclose(full[0][:, measured], sinogram[:, measured], rtol=1e-5)
    np.save("m.npy", np.array([{}]))
    assert lsr(f"{line} --force") == 1
    assert "m.npy is not a complete .npy array of numbers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("metal missing.nrrd out.nrrd", "no file or folder missing.nrrd"),
        ("metal in.nrrd old.nrrd", "old.nrrd exists"),
        ("metal in.nrrd out.nrrd --generated old.nrrd", "old.nrrd exists"),
        ("metal in.nrrd in.nrrd --force", "overlaps the input"),
        ("metal in.nrrd dicom/../in.nrrd --force", "overlaps the input"),
        ("metal in.nrrd link.nrrd --force", "overlaps the input"),
        ("metal link.nrrd in.nrrd --force", "overlaps the input"),
        ("metal in.nrrd hard.nrrd --force", "overlaps the input"),
        ("metal in.nrrd old.nrrd --mask old.nrrd --force", "overlaps the input"),
        ("metal in.nrrd out.nrrd --generated in.nrrd --force", "overlaps the input"),
        ("metal dicom dicom --force", "overlaps the input"),
        ("metal dicom dicom/out --force", "overlaps the input"),
        ("metal dicom/IM000 dicom --force", "overlaps the input"),
        ("metal dicom . --force", "overlaps the input"),
        ("metal dicom mine --force", "files that LSR did not write"),
        ("metal dicom mine/notes --force", "is a file"),
        ("metal in.nrrd out.nrrd --generated out.nrrd", "overlap"),
        ("metal in.nrrd out.nrrd --record old.nrrd --force", "End it with .json"),
        ("metal in.nrrd old.nrrd/out.nrrd", "Cannot write"),
        (f"metal in.nrrd {'x' * 300}.nrrd", "Cannot write"),
        ("metal dicom out.nrd", "Cannot tell a format"),
        ("metal in.nrrd out", "DICOM is written only from DICOM"),
        ("metal in.nrrd out.nrrd --air 0", "Give both"),
        ("metal in.nrrd out.nrrd --slices a", "not a slice"),
        ("truncation in.nrrd out.nrrd --threshold 2000", "Add --metal"),
        ("truncation in.nrrd out.nrrd --metal-map m.nrrd", "Add --metal"),
        ("truncation in.nrrd old.nrrd --reference old.nrrd --force", "overlaps the input"),
        ("metal in.nrrd out.nrrd --structure hip", "Give --mask too"),
        ("metal in.nrrd out.nrrd --spacing 1 1 1", "no TIFF stack"),
        ("metal in.nrrd out.nrrd --phase 1", "no series or phase"),
        ("metal dicom out.nrrd --phase 2", "Choose one with --phase"),
        ("metal dicom out.nrrd --mask dicom/IM000", "no RT Structure Set"),
        ("truncation in.nrrd out.nrrd --reference dicom --reference-series 9", "with --reference-series"),
        ("metal in.nrrd out.nrrd --sheet s.jpg", "End it with .png"),
        ("sinogram s.npy out.nrrd --geometry g.json --metal-map m.nrrd", "Add --metal"),
    ],
)
def test_refusals_take_one_line_come_before_the_work_and_change_nothing(folder, monkeypatch, capsys, line, cause):
    monkeypatch.setattr(correction, "correct", lambda *_, **__: pytest.fail("the work began"))
    volume_file("old.nrrd")
    os.symlink("in.nrrd", "link.nrrd")
    os.link("in.nrrd", "hard.nrrd")
    os.mkdir("mine")
    (folder / "mine/notes").write_text("mine")
    np.save("s.npy", np.zeros((4, 9)))
    (folder / "g.json").write_text(
        '{"beam": "parallel", "views": 4, "arc_deg": 180, "bin_mm": 1, "slice_mm": 1, "mu_water_per_mm": 0.02}'
    )
    before = contents(folder)
    assert lsr(line) in (1, 2)
    (said,) = capsys.readouterr().err.splitlines()
    assert cause in said and contents(folder) == before


@pytest.mark.parametrize(("output", "saved"), [("out", "out/plan.dcm"), ("out.nrrd", "out.nrrd")])
def test_what_is_saved_at_the_output_during_the_work_is_kept(folder, monkeypatch, output, saved):
    def save_meanwhile(*arguments, correct=correction.correct, **options):
        (folder / saved).parent.mkdir(exist_ok=True)
        (folder / saved).write_text("mine")
        return correct(*arguments, **options)

    monkeypatch.setattr(correction, "correct", save_meanwhile)
    assert lsr(f"metal dicom {output} --slices 0") == 1
    assert (folder / saved).read_text() == "mine"


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (MemoryError(), "split the scan"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "split the scan"),
        (RuntimeError("CUDA out of memory.\nTried to allocate"), "--device cpu"),
    ],
)
def test_lack_of_memory_takes_one_line(monkeypatch, capsys, error, advice):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(correction, "correct", fail)
    assert lsr("metal in.nrrd out.nrrd") == 1
    (said,) = capsys.readouterr().err.splitlines()
    assert "ran out of memory" in said and advice in said


@pytest.mark.skipif(sys.platform == "win32", reason="a process cannot send itself these signals there")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_leaves_the_old_output(folder, number):
    volume_file("out.nrrd", body(seed=1))
    before = contents(folder)
    line = [sys.executable, "-c", STOP_WHILE_WRITING, *f"metal in.nrrd out.nrrd --force --slices 0 {number:d}".split()]
    done = subprocess.run(
        line, capture_output=True, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    assert (done.returncode, done.stderr.count("\n")) == (128 + number, 1)
    assert contents(folder) == before


def test_a_terminal_sees_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress_bar("metal") as progress:
        progress(0, 4)
        time.sleep(0.11)  # tqdm draws ten times a second
        progress(1, 4)
    assert " 25%" in (shown := capsys.readouterr().err) and "00:00 left" in shown
