import json

import numpy as np
import pytest
from lsr_ct.cli.main import main
from lsr_ct.io.read import read_volume
from lsr_ct.io.write import write_volume
from lsr_ct.simulation.scanner import Pose, place, random_scale, random_shift
from lsr_ct.tomo.geometry import Grid, centred
from lsr_ct.volume.volume import Volume
from research_scans import GRID, person, write_scan

SMALL = ["--size", "96", "--views", "144", "--bins", "96"]


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("clean") / "scan.nrrd", person())


def simulate(scan, folder, *options):
    assert main(["simulate", str(scan), str(folder), *SMALL, *options]) == 0
    volumes = {name: read_volume(folder / f"{name}.nrrd").voxels for name in ("damaged", "truth", "metal")}
    return volumes | {name: np.load(folder / f"{name}.npy") for name in ("sinogram", "measured")}


def centroid(image, grid):
    return [(image.sum(1 - axis) @ centred(grid.shape[axis], grid.pixel_mm[axis])) / image.sum() for axis in (1, 0)]


def test_a_pose_moves_and_enlarges_in_millimetres():
    source, target = Grid((100, 160), (2.0, 1.0)), Grid.square(100, 4.0)
    hu = np.where(source.distance_mm((0, 20)) < 40, 0, -1000)[None]
    image = place(hu, source, target, Pose((30, -50), 1.5))[0].numpy()
    assert centroid(image, target) == pytest.approx([20 * 1.5 + 30, -50], abs=0.3)
    assert image.sum() * 16 == pytest.approx(np.pi * 60**2, rel=0.02)


def test_a_roll_is_undone():
    hu = np.where(GRID.distance_mm((100 * np.sin(0.5), 100 * np.cos(0.5))) < 40, 0, -1000)[None]
    assert centroid(place(hu, GRID, GRID, Pose(), roll=0.5)[0].numpy(), GRID) == pytest.approx([100, 0], abs=1)


def test_random_poses_are_the_papers():
    random = np.random.default_rng(0)
    shifts, scales = np.array([random_shift(random) for _ in range(99)]), [random_scale(random) for _ in range(99)]
    assert 25 <= abs(shifts).min() < abs(shifts).max() <= 50
    assert len({tuple(signs) for signs in shifts > 0}) == 4
    assert 1.1 <= min(scales) < max(scales) <= 1.2


@pytest.mark.parametrize("beam", ["parallel", "fan-flat", "fan-curved"])
def test_the_engine_takes_a_truncated_scan_and_lands_on_its_truth(scan, tmp_path, beam):
    files = simulate(scan, tmp_path, "--fom-radius", "100", "--beam", beam, "--views", "288")
    inside = GRID.distance_mm() < 90
    assert abs(files["truth"] - person())[:, inside].mean() < 25
    assert (files["damaged"] - files["truth"])[:, inside].mean() > 150
    assert (files["damaged"][:, GRID.distance_mm() > 100] == -1024).all()
    assert not files["sinogram"][~files["measured"]].any()

    paths = [str(tmp_path / name) for name in ("sinogram.npy", "out.nrrd", "geometry.json", "measured.npy")]
    options = ["--geometry", paths[2], "--measured", paths[3], "--size", "96", "--method", "water-cylinder"]
    assert main(["sinogram", *paths[:2], *options]) == 0
    result, truth = read_volume(paths[1]), read_volume(tmp_path / "truth.nrrd")
    assert np.allclose(result.affine, truth.affine)
    assert abs(result.voxels - truth.voxels)[:, inside].mean() < 50


def test_an_implant_lies_where_it_was_put_and_streaks(scan, tmp_path):
    files = simulate(scan, tmp_path, "--implant", "20", "-60", "30", "--material", "steel", "--slices", "1:2")
    assert files["damaged"].shape == (2, 96, 96)
    assert centroid(files["metal"][0], GRID) == pytest.approx([-60, 30], abs=2)
    assert (files["damaged"][files["metal"] > 0] == 3071).all()
    assert files["truth"].max() < 1000
    assert (files["damaged"] - files["truth"])[:, GRID.distance_mm((30, 20)) < 50].std() > 15


@pytest.mark.parametrize("kind", ["screws", "ball", "fillings"])
def test_implants_find_the_spine_of_a_shifted_patient(scan, tmp_path, kind):
    simulate(scan, tmp_path, "--metal", kind, "--shift", "--enlarge", "--slices", "2:2")
    account = json.loads((tmp_path / "simulation.json").read_text())
    middle = np.mean([[part["start"], part["end"]] for part in account["damage"]["implants"]], (0, 1))
    assert (middle - account["pose"]["shift_mm"]) / account["pose"]["scale"] == pytest.approx([0, 50], abs=22)


def test_missing_views(scan, tmp_path):
    views = simulate(scan, tmp_path, "--arc", "120", "--view-step", "4")["measured"].all((0, 2))
    assert np.flatnonzero(views).tolist() == list(range(0, 96, 4))


def test_storage_order_does_not_matter_and_the_seed_does(scan, tmp_path):
    volume = read_volume(scan)
    turned = Volume(volume.voxels[:, ::-1].transpose(0, 2, 1).copy(), volume.affine[:, [1, 0, 2, 3]] * [-1, 1, 1, 1])
    write_volume(turned, tmp_path / "turned.nrrd")
    runs = (scan, "0"), (tmp_path / "turned.nrrd", "0"), (scan, "1")
    first, same, other = (
        simulate(path, tmp_path / str(n), "--implant", "10", "0", "0", "--seed", seed)["sinogram"]
        for n, (path, seed) in enumerate(runs)
    )
    assert np.allclose(first, same, atol=1e-3)
    assert not np.allclose(first, other, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "No damage"),
        ("--fom-radius -3", "above zero"),
        ("--fom-radius 0.1", "no ray"),
        ("--implant 5 400 0", "outside the field"),
        ("--implant 5 1", "DIAMETER"),
        ("--arc 90 --shift 3", "two numbers"),
        ("--arc 90 --enlarge 115", "factor"),
        ("--metal ball --kvp 120000", "kVp"),
        ("--arc 90 --slices 2:9", "does not exist"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_written(scan, tmp_path, capsys, options, cause):
    assert main(["simulate", str(scan), str(tmp_path / "out"), *SMALL, *options.split()]) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_results_are_replaced_only_by_force_and_an_input_never(scan, tmp_path):
    simulate(scan, tmp_path, "--arc", "90")
    assert main(["simulate", str(scan), str(tmp_path), *SMALL, "--arc", "90"]) == 1
    assert main(["simulate", str(tmp_path / "truth.nrrd"), str(tmp_path), *SMALL, "--arc", "90", "--force"]) == 1
    simulate(scan, tmp_path, "--arc", "90", "--force")
