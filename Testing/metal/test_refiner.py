import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct import LsrError
from lsr_ct.metal.refiner import FORMAT, Estimates, Refiner, load_refiner
from lsr_ct.prior.model_file import save_weights

CPU = torch.device("cpu")


@given(st.integers(1, 40), st.integers(1, 40))
def test_an_untrained_refiner_changes_nothing_at_any_size(rows, columns):
    estimates = Estimates(*torch.rand(8, 1, rows, columns))
    image, _ = Refiner((8, 8, 8)).eval()(estimates, torch.ones(1))
    assert torch.equal(image, estimates.inpainted + estimates.recovered)


def test_a_refiner_for_other_inputs_is_refused_with_the_cause(tmp_path):
    save_weights(Refiner(), tmp_path / "old.safetensors", {"format": FORMAT, "version": "1"})
    with pytest.raises(LsrError, match="Train it again"):
        load_refiner(tmp_path / "old.safetensors", CPU)
