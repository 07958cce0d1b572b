"""Model files: safetensors, with the architecture and the format's version in the metadata. Nothing is unpickled."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from ..errors import LsrError
from ..io.outputs import atomic_path
from .network import Architecture, Network

BUNDLED = Path(__file__).with_name("body.safetensors")
MODEL_VERSION = 1

Built = TypeVar("Built", bound=nn.Module)


def save_model(network: Network, path: str | Path, training: Mapping[str, object] | None = None) -> None:
    """Write a prior. `training` is stored with the weights, to say how they were made."""
    save_network(network, path, "model", MODEL_VERSION, training)


def save_network(
    network: nn.Module, path: str | Path, kind: str, version: int, training: Mapping[str, object] | None
) -> None:
    """Write a network whose `architecture` is a dataclass."""
    metadata = {
        "format": f"lsr-ct-{kind}",
        "version": str(version),
        "architecture": json.dumps(vars(network.architecture)),
        "training": json.dumps(training or {}),
    }
    save_weights(network, path, metadata)


def save_weights(network: nn.Module, path: str | Path, metadata: dict[str, str]) -> None:
    """Write any network's weights in half precision."""
    weights = {name: weight.detach().half().cpu().contiguous() for name, weight in network.state_dict().items()}
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise LsrError(f"The weights are too large or not numbers, so {path} was not written. Train at a lower rate.")
    with atomic_path(Path(path)) as temporary:
        temporary.write_bytes(save(weights, metadata))


def load_model(path: str | Path | None = None) -> tuple[Network, str]:
    """The network in a file, or the bundled one, and the file's SHA-256."""
    return load_weights(
        Path(path or BUNDLED), "model", MODEL_VERSION, lambda found: Network(Architecture(**architecture_in(found)))
    )


def architecture_in(metadata: Mapping[str, str]) -> dict[str, Any]:
    """The fields of the architecture that `save_network` stored."""
    stated = json.loads(metadata["architecture"])
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stated.items()}


def load_weights(path: Path, kind: str, version: int, build: Callable[[Mapping[str, str]], Built]) -> tuple[Built, str]:
    """The network that `build` makes from a file's metadata, with the file's weights, and the file's SHA-256."""
    advice = "Choose a file that `lsr train` wrote."
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError) as error:
        raise LsrError(f"Cannot read the {kind} {path}: {error}. {advice}") from error
    if metadata.get("format") != f"lsr-ct-{kind}":
        raise LsrError(f"{path} is not an LSR {kind}. {advice}")
    try:
        if int(metadata["version"]) > version:
            raise LsrError(f"The {kind} {path} was written by a newer release. Update LSR to use it.")
        network = build(metadata)
        network.load_state_dict(weights)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise LsrError(f"The weights in {path} do not match the architecture that it states. {advice}") from error
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise LsrError(f"The {kind} {path} holds weights that are not numbers. {advice}")
    return network, hashlib.sha256(path.read_bytes()).hexdigest()
