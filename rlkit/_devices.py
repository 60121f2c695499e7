"""Transfers between the host and an accelerator, and accelerators that have no float64."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

K = TypeVar("K")

WITHOUT_FLOAT64 = {"mps"}
_ALIGNMENT = 16  # Bytes. Compiled kernels copy an argument that starts anywhere else.


def held(dtype: torch.dtype, device: torch.device | str | None) -> torch.dtype:
    """The dtype in which `device` holds values of `dtype`."""
    narrow = dtype is torch.float64 and device and torch.device(device).type in WITHOUT_FLOAT64
    return torch.float32 if narrow else dtype


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in the widest floats of its device."""
    return tensor.to(held(torch.float64, tensor.device))


class WideModule(nn.Module):
    """A module whose float64 buffers become float32 when it moves to a device that needs that."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for name, buffer in self.named_buffers(recurse=False):
            if buffer.dtype is torch.float64:
                device = fn(buffer.new_empty(0, dtype=torch.float32)).device
                setattr(self, name, buffer.to(held(buffer.dtype, device)))
        return super()._apply(fn, recurse)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A small one goes to a GPU with no wait for the work queued there."""
    if (dtype := held(tensor.dtype, device)) is not tensor.dtype:
        tensor = tensor.to(dtype)
    return tensor.to(device, non_blocking=device.type == "cuda")


def upload(arrays: Mapping[K, NDArray[Any]], device: torch.device) -> dict[K, Tensor]:
    """Copies of `arrays` on `device`, in one transfer. They are views of one block of bytes."""
    if not arrays:
        return {}
    if device.type in WITHOUT_FLOAT64:
        arrays = {k: a.astype("f") if a.dtype == np.float64 else a for k, a in arrays.items()}
    sizes = (array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays.values())
    *starts, total = accumulate(sizes, initial=0)
    pinned = device.type == "cuda"
    block = torch.empty(total, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    content = block.numpy()
    for start, array in zip(starts, arrays.values(), strict=True):
        np.ndarray(array.shape, array.dtype, content, start)[...] = array
    block = block.to(device, non_blocking=pinned)
    return {
        key: block[start : start + array.nbytes].view(_in_torch(array.dtype)).view(array.shape)
        for start, (key, array) in zip(starts, arrays.items(), strict=True)
    }


def download(tensors: Mapping[K, Tensor]) -> dict[K, NDArray[Any]]:
    """`tensors` as arrays, with one wait for their GPU. Those on the host are not copied."""
    if len(tensors) < 2 or not all(tensor.is_cuda for tensor in tensors.values()):
        return {key: tensor.numpy(force=True) for key, tensor in tensors.items()}
    content = torch.cat([as_bytes(tensor) for tensor in tensors.values()]).numpy(force=True)
    starts = accumulate((tensor.nbytes for tensor in tensors.values()), initial=0)
    return {
        key: np.ndarray(tensor.shape, numpy_dtype(tensor.dtype), content, start)
        for start, (key, tensor) in zip(starts, tensors.items(), strict=False)
    }


def as_bytes(tensor: Tensor) -> Tensor:
    """The bytes of a tensor in row-major order: a view, if it is contiguous."""
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    # A lone element may have any stride, which a view of another dtype refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


@cache
def _in_torch(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """The NumPy counterpart of a torch dtype."""
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
