import base64
import csv
import io
import re

import numpy as np
import pytest
import torch
from lsr_ct.cli.main import main
from lsr_ct.evaluation.evaluate import choose_cases
from lsr_ct.evaluation.plan import Plan
from lsr_ct.evaluation.trial import metal_figures, ssim, truncation_figures
from lsr_ct.metal.refiner import load_refiner
from lsr_ct.prior.model_file import save_model
from lsr_ct.prior.network import Network
from lsr_ct.training.recipes import PRESETS
from lsr_ct.training.scans import Screening, find_patients
from lsr_ct.truncation.sinogram_unet import SinogramUNet, UNetArchitecture, save_unet
from PIL import Image
from research_scans import GRID, person, write_patients, write_scan

NAME = "=1&amp;2"


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def means(folder):
    return {(r["experiment"], r["method"], r["figure"]): float(r["mean"]) for r in read(folder / "summary.csv")}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Everything, with untrained models: only the classical methods' figures mean something."""
    folder = tmp_path_factory.mktemp("evaluation")
    write_scan(folder / "scans" / NAME / "scan.nrrd", person())
    save_model(Network(PRESETS["tiny"].architecture), folder / "m.safetensors")
    options = ["--model", str(folder / "m.safetensors"), "--size", "96", "--slices", "2", "--steps", "2"]
    save_unet(SinogramUNet(UNetArchitecture(widths=(4, 4))), folder / "u.safetensors")
    options += ["--unet", str(folder / "u.safetensors")]
    assert main(["evaluate", str(folder / "scans"), str(folder / "out"), *options]) == 0
    return folder / "out"


def test_every_method_meets_every_experiment_that_it_suits(report):
    rows = read(report / "slices.csv")
    assert len(rows) == (3 * 6 + 2 + 2 * 5) * 2
    for row in rows:
        filled = {name for name in ("mae_inside", "mae_outside", "mae_sinogram", "rmse", "ssim") if row[name]}
        if row["experiment"].startswith("metal"):
            assert filled == {"rmse", "ssim"}
        elif row["experiment"] == "truncation-volume":
            assert filled == {"mae_inside", "mae_outside"}
        else:
            assert filled == {"mae_inside", "mae_outside", "mae_sinogram"}


def test_the_classical_methods_beat_no_correction(report):
    mean = means(report)
    for experiment in ("truncation", "shifted", "enlarged"):
        for method in ("water-cylinder", "adt", "sinogram-unet"):  # Untrained, the U-Net is a coarse water cylinder.
            assert mean[experiment, method, "mae_inside"] < mean[experiment, "uncorrected", "mae_inside"] / 4
            assert mean[experiment, method, "mae_sinogram"] < mean[experiment, "uncorrected", "mae_sinogram"] / 2
    assert mean["enlarged", "uncorrected", "mae_inside"] > mean["truncation", "uncorrected", "mae_inside"]
    assert mean["shifted", "uncorrected", "mae_sinogram"] != mean["truncation", "uncorrected", "mae_sinogram"]


def test_the_summary_is_that_of_the_slices(report):
    values = [
        float(r["mae_outside"])
        for r in read(report / "slices.csv")
        if (r["experiment"], r["method"]) == ("shifted", "adt")
    ]
    (row,) = (r for r in read(report / "summary.csv") if list(r.values())[:3] == ["shifted", "adt", "mae_outside"])
    assert [float(row["mean"]), float(row["deviation"])] == pytest.approx(
        [np.mean(values), np.std(values, ddof=1)], abs=0.02
    )
    shown = re.findall(r"<td>ADT</td><td>[^<]*</td><td>([\d.]+)", (report / "report.html").read_text(encoding="utf-8"))
    assert float(shown[2]) == pytest.approx(np.mean(values), abs=0.06)  # after the first table and the paper's


def test_the_page_stands_alone_and_marks_what_it_quotes(report):
    page = (report / "report.html").read_text(encoding="utf-8")
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 6 + 2
    for source in sources:
        assert Image.open(io.BytesIO(base64.b64decode(source.removeprefix("data:image/png;base64,")))).width > 500
    assert re.search(r"not measured here(?:(?!</table>).)*Sinogram U-Net</td><td>26.2 ± 24.0", page, re.DOTALL)
    assert "limited to 2 steps" in page


def test_a_patients_name_stays_text(report):
    assert "=1&amp;amp;2" in (report / "report.html").read_text(encoding="utf-8")
    assert {row["patient"] for row in read(report / "slices.csv")} == {f"'{NAME}"}


def test_slices_grow_apart_with_distance(report):
    rows = read(report / "distances.csv")
    assert [float(row["apart_mm"]) for row in rows] == [6, 12, 18]
    for name in ("image", "sinogram", "latent"):
        assert 0 < float(rows[0][name]) < float(rows[-1][name])


def test_the_bundled_model_wins_and_loose_files_are_patients(tmp_path):
    write_scan(tmp_path / "scans" / "scan.nrrd", person())
    options = ["--size", "128", "--slices", "1", "--experiments", "truncation", "--methods", "lsr", "water-cylinder"]
    assert main(["evaluate", str(tmp_path / "scans"), str(tmp_path), *options]) == 0
    mean = means(tmp_path)
    assert mean["truncation", "lsr", "mae_outside"] < mean["truncation", "water-cylinder", "mae_outside"]


@pytest.mark.parametrize(("slices", "expected"), [(1, [1]), (7, [3, 3, 1]), (99, [3, 1] * 3)])
def test_cases_are_spread_over_the_patients(tmp_path, slices, expected):
    cases = list(choose_cases(find_patients(write_patients(tmp_path)), slices, Screening(), 0))
    assert [len(case.indices) for case in cases] == expected
    assert len({case.patient for case in cases}) == min(3, len(expected))


def test_the_published_method_is_the_papers_recipe():
    assert [Plan().settings_for(method).recipe for method in ("lsr", "lsr-paper")] == ["default", "paper"]


def test_the_unet_has_a_row_only_if_one_is_given():
    assert "sinogram-unet" not in Plan().trials["truncation"]
    assert "sinogram-unet" in Plan(unet="unet.safetensors").trials["truncation"]


def test_wrong_input_is_named(tmp_path, capsys):
    for options, cause in (
        ("", "no scan"),
        ("--methods sinogram-unet", "Give --unet"),
        ("--slices 0", "at least 1"),
        ("--methods nmar --experiments shifted", "applies"),
    ):
        assert main(["evaluate", str(tmp_path), str(tmp_path / "out"), *options.split()]) == 1
        assert cause in capsys.readouterr().err


def test_the_refiner_is_named_and_a_bad_one_refused(report, tmp_path, capsys):
    assert load_refiner(None, torch.device("cpu"))[1] in (report / "report.html").read_text(encoding="utf-8")
    assert main(["evaluate", str(report.parent / "scans"), str(tmp_path), "--refiner", str(report / "slices.csv")]) == 1
    assert "Cannot read the refiner" in capsys.readouterr().err


def test_errors_are_counted_in_their_own_region():
    truth = np.zeros(GRID.shape)
    result = np.select([GRID.distance_mm() <= 75, GRID.distance_mm() < 250], [-7, 40], 999)
    assert truncation_figures(result, truth, GRID, 75) == {"mae_inside": 7, "mae_outside": 40}


def test_a_kept_implant_costs_nothing_and_lost_bone_does():
    truth, metal = person()[2], GRID.distance_mm((30, 0)) < 8
    assert metal_figures(np.where(metal, 3000, truth), truth, GRID, metal) == pytest.approx(
        {"rmse": 0, "ssim": 1, "bone_dice": 1}
    )
    assert metal_figures(truth + 30, truth, GRID, metal)["rmse"] == 30
    assert metal_figures(truth.clip(max=100), truth, GRID, metal)["bone_dice"] == 0
    assert "bone_dice" not in metal_figures(truth, truth.clip(max=100), GRID, metal)


def test_ssim_of_two_flat_images_is_their_luminance_term():
    assert ssim(np.zeros((9, 9)), np.full((9, 9), 500)) == pytest.approx((0.75 + 1e-4) / (0.8125 + 1e-4))
