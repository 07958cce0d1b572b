"""Choose where to compute."""

import torch

from .errors import LsrError


def choose_device(name: str) -> torch.device:
    """`auto` takes CUDA only if a real convolution runs on it: a card can be listed and still have no kernels."""
    if name != "cpu":
        try:
            probe = torch.ones(1, 1, 4, 4, device="cuda")
            torch.nn.functional.conv2d(probe, probe).item()
            return torch.device("cuda")
        except (AssertionError, OSError, RuntimeError) as error:
            if name == "cuda":
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise LsrError(f"CUDA does not work here: {reason}. Choose the device cpu or auto.") from error
    return torch.device("cpu")
