"""A graphics card for machines that have none.

The arithmetic is the CPU's. This only keeps a register of the tensor objects that would live on the card, follows it
through every torch call, and fails where CUDA would refuse or compute something else. Torch's own gradients
are taken on trust.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

CARD = torch.device("cuda", 0)
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "mv", "dot", "einsum"}
ACROSS_DEVICES = {"copy_", "_has_compatible_shallow_copy_type", "new_tensor", "view_as", "expand_as", "reshape_as"}


def tensors_in(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


class PretendCuda(TorchFunctionMode):
    """Set `most_slices`, and projecting a larger batch runs out of memory."""

    most_slices = None
    _register = WeakTensorKeyDictionary()  # One for all tests, since the engine caches tensors by their device.

    def watching(self, backward):
        """For the backward pass of a custom function, which autograd calls outside this mode."""

        def watched(node, *gradients):
            with self:
                return backward(node, *self._enter(gradients, True))

        return watched

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        given = list(tensors_in(*args, *kwargs.values()))
        on_card = any(tensor in self._register for tensor in given)
        if name in ("__get__", "__set__"):
            return self._attribute(function, args, on_card)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, args, kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            wanted = torch.device(kwargs["device"]).type == "cuda"
            return self._made(function, args, kwargs, wanted)
        if not on_card:
            return function(*args, **kwargs)
        self._check(name, args, kwargs, given)
        result = function(*args, **kwargs)
        return self._enter(result, args[0] in self._register if name in ACROSS_DEVICES else True)

    def _check(self, name, args, kwargs, given):
        assert name not in ("numpy", "__array__"), "NumPy cannot read a tensor on the card"
        if name in ("__getitem__", "__setitem__"):  # The card takes the host's indices, and its values for a slice.
            assert args[0] in self._register or not any(t in self._register for t in tensors_in(args[1])), name
            masked = bool(list(tensors_in(args[1])))
            given = list(tensors_in(args[0], *args[2:])) if masked else []
        if name not in ACROSS_DEVICES:
            assert len({t in self._register for t in given if t.dim()}) < 2, f"{name} mixes the host and the card"
        if name in PRODUCTS:
            assert all(t.is_floating_point() or t.is_complex() for t in given), "no integer matrices"
        if name == "fft_irfft":
            length = args[1] if len(args) > 1 else kwargs.get("n") or 2 * (args[0].shape[-1] - 1)
            ends = args[0][..., : length // 2 + 1 : length // 2 + length % 2]
            assert ends.imag.abs().max() <= 1e-6 * args[0].abs().max(), "cuFFT needs real DC and Nyquist terms"
            if self.most_slices is not None and len(args[0]) > self.most_slices:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    def _attribute(self, accessor, args, on_card):
        name = accessor.__self__.__name__
        if on_card and name in ("device", "is_cuda"):
            return CARD if name == "device" else True
        if accessor.__name__ == "__set__" and name == "data":  # how a module moves its weights
            self._enter(args[0], args[1] in self._register)
        return self._enter(accessor(*args), on_card)

    def _made(self, function, args, kwargs, on_card):
        made = function(*args, **kwargs | {"device": "cpu"})
        return self._enter(made.clone() if any(made is tensor for tensor in tensors_in(*args)) else made, on_card)

    def _move(self, name, args, kwargs):
        tensor, *targets = args
        was_on_card = on_card = tensor in self._register
        dtype = kwargs.get("dtype")
        for target in (name if name != "to" else None, kwargs.get("device"), *targets):
            if isinstance(target, torch.Tensor):
                on_card, dtype = target in self._register, target.dtype
            elif isinstance(target, str | torch.device):
                on_card = torch.device(target).type == "cuda"
            elif isinstance(target, torch.dtype):
                dtype = target
        layout = kwargs.get("memory_format", torch.preserve_format)
        return self._enter(tensor.to(dtype=dtype, copy=on_card != was_on_card, memory_format=layout), on_card)

    def _enter(self, result, on_card):
        for tensor in tensors_in(result) if on_card else ():
            self._register[tensor] = True
        return result
