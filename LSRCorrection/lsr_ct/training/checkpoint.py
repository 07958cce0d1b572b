"""The state of an unfinished run, in one safetensors file. Nothing is unpickled."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..errors import LsrError
from ..io.outputs import atomic_path

CHECKPOINT_VERSION = 1
RESTART = "pass --restart to discard it and begin again"


def save_checkpoint(
    path: Path, state: Mapping[str, Tensor], run: Mapping[str, Any], step: int, history: list[dict[str, float]]
) -> None:
    """`run` holds whatever must stay the same for the run to resume."""
    stored = {"version": CHECKPOINT_VERSION, "run": run, "step": step, "history": history}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    with atomic_path(path) as partial:
        partial.write_bytes(save(tensors, {"lsr": json.dumps(stored)}))  # `save_file` lets only the owner read it.


def check_checkpoint(path: Path, run: Mapping[str, Any]) -> tuple[int, list[dict[str, float]]]:
    """The steps done and their history, if the checkpoint belongs to this run."""
    begun, step, history = read_checkpoint(path)
    if changed := [key for key, value in json.loads(json.dumps(run)).items() if begun.get(key) != value]:
        raise LsrError(
            f"The checkpoint {path} is of a run that differs in: {', '.join(changed)}. "
            f"Repeat that run's command to resume it, or {RESTART}."
        )
    return step, history


def read_checkpoint(path: Path) -> tuple[dict[str, Any], int, list[dict[str, float]]]:
    """The run, the step and the history that `save_checkpoint` was given."""
    try:
        with safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["lsr"])
        if stored["version"] > CHECKPOINT_VERSION:
            raise LsrError(f"The checkpoint {path} was written by a newer release. Update LSR, or {RESTART}.")
        if "norm_groups" in (architecture := stored["run"].get("architecture", {})):
            architecture.setdefault("widen_in_blocks", False)  # Release 0.1.0 had no other blocks.
        return stored["run"], stored["step"], stored["history"]
    except (OSError, SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise LsrError(f"The checkpoint {path} is damaged. Restore it from a copy, or {RESTART}.") from error


def restore_checkpoint(path: Path, state: Mapping[str, Tensor]) -> None:
    """Fill the tensors from a checkpoint that has been checked."""
    with safe_open(path, "pt") as file:
        for name, tensor in state.items():
            tensor.copy_(file.get_tensor(name))
