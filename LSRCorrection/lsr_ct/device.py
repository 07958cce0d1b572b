"""Choose where to compute and how much at once, and recover when the graphics card fails. Importing it is cheap."""

from __future__ import annotations

import ctypes
import gc
import os
import platform
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, ParamSpec

from .errors import DeviceError

if TYPE_CHECKING:
    import torch

    from .record import Result
    from .settings import Settings

Arguments = ParamSpec("Arguments")
Attempt = Literal["batched", "single", "cpu"]

SLICE_PIXELS = 512**2  # The counts below are of slices of this size.
CPU_SLICES = 4  # More are no quicker, since they leave the cache.
MOST_CUDA_SLICES = 32  # The largest batch whose memory was measured.
CUDA_BYTES_PER_SLICE = 200 * 2**20  # Twice the 3 GB that 32 slices take, for the libraries' work space.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_CARD_FAILURE = re.compile("cuda|cudnn|cufft|cublas", re.IGNORECASE)
_attempt: ContextVar[Attempt] = ContextVar("attempt", default="batched")


def choose_device(name: str) -> torch.device:
    """`auto` takes CUDA only if a real convolution runs on it: a card can be listed and still have no kernels."""
    import torch

    if name != "cpu" and _attempt.get() != "cpu":
        try:
            probe = torch.ones(1, 1, 4, 4, device="cuda")
            torch.nn.functional.conv2d(probe, probe).item()
            return torch.device("cuda")
        except (AssertionError, OSError, RuntimeError) as error:
            if name == "cuda":
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise DeviceError(f"CUDA does not work here: {reason}.") from error
    return torch.device("cpu")


def slices_at_once(device: torch.device, pixels: int) -> int:
    """How many slices of that many pixels fit into one batch, by the memory that is free now."""
    import torch

    if device.type == "cpu":
        most = CPU_SLICES
    elif _attempt.get() == "single":
        most = 1
    else:
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        most = min((torch.cuda.mem_get_info()[0] + cached) // CUDA_BYTES_PER_SLICE, MOST_CUDA_SLICES)
    return max(most * SLICE_PIXELS // max(pixels, SLICE_PIXELS), 1)


def mixed_precision(device: torch.device) -> torch.autocast:
    """For training: convolutions in bfloat16, on hardware that has it. Its range needs no scaling of gradients."""
    import torch

    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        capabilities = getattr(torch.cpu, "get_capabilities", dict[str, bool])()  # older releases of torch cannot say
        has_bfloat16 = capabilities.get("avx512_bf16", False)
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16)


def retrying(correct: Callable[Arguments, Result], settings: Settings) -> Callable[Arguments, Result]:
    """`correct`, begun again if the card fails: first a slice at a time and then, on the device `auto`, on the CPU."""
    attempts: dict[Attempt, str | None] = {"batched": None}
    if settings.device != "cpu":
        attempts["single"] = "The graphics card failed on a batch of slices, so they were corrected one at a time."
    if settings.device == "auto":
        attempts["cpu"] = "The graphics card failed or had too little memory, so the CPU did the work."

    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        waiting = list(attempts)
        while True:
            attempt = waiting.pop(0)
            token = _attempt.set(attempt)
            try:
                result = correct(*args, **kwargs)
            except RuntimeError as error:
                if not (waiting and _CARD_FAILURE.search(str(error))):
                    raise
            else:
                result.record.notes += filter(None, [attempts[attempt]])
                return result
            finally:
                _attempt.reset(token)
            gc.collect()  # The failed attempt's tensors hold the card's memory until then.

    return run


def tune_process() -> None:
    """Settings for a process of LSR's own. Call it before torch loads.

    Idle threads spin only briefly, or they would halve the speed on a busy machine. glibc keeps the memory that one
    batch frees for the next, or a tenth of the time would go to page faults.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
