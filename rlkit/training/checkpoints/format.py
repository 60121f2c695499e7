"""Version 1 of the checkpoint format: a state as a JSON tree and a safetensors file."""

import math
import os
import re
import zlib
from collections import Counter, OrderedDict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlkit._disk import sync

_CHUNK = 1 << 20  # Bytes. So much stays in the cache from the read to the checksum.
_MAP_FROM = 32 << 20
_DTYPES = {
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16),
    *(torch.float16, torch.float32, torch.float64, torch.complex64),
}


def encode(state: Any, name: str) -> tuple[Any, dict[str, Tensor]]:
    """Split the state of the object `name` into a JSON tree and the tensors that it refers to."""
    tensors: dict[str, Tensor] = {}
    seen: dict[tuple[Any, ...], str] = {}

    def refuse(what: str, where: str) -> TypeError:
        return TypeError(
            f"{where} is {what}, which a checkpoint cannot hold. A state is made of dicts, lists, "
            "tuples, dense tensors, numeric arrays, numbers, strings and None."
        )

    def keep(tensor: Tensor, where: str) -> str:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise refuse("a tensor that has no values yet", where)
        if tensor.layout != torch.strided or tensor.is_nested or tensor.dtype not in _DTYPES:
            raise refuse(f"a {tensor.dtype} tensor of layout {tensor.layout}", where)
        tensor = tensor.detach().resolve_conj().resolve_neg()
        memory = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if memory not in seen:
            seen[memory] = f"{len(tensors)}:{where}"[:120]
            tensors[seen[memory]] = tensor
        return seen[memory]

    def walk(value: Any, where: str) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, Tensor):
            return {"tensor": keep(value, where)}
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            try:
                if not array.flags.writeable or any(step < 0 for step in array.strides):
                    array = array.copy()
                tensor = torch.from_numpy(array)
            except (TypeError, ValueError):
                raise refuse(f"an array of dtype {array.dtype}", where) from None
            return {"array" if isinstance(value, np.ndarray) else "scalar": keep(tensor, where)}
        if isinstance(value, list | tuple):
            items = [walk(item, f"{where}[{i}]") for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            pairs = [
                [walk(key, f"A key of {where}"), walk(item, f"{where}[{key!r}]")]
                for key, item in value.items()
            ]
            if hasattr(value, "_metadata"):  # The layer versions in a module's state.
                return {"module": [pairs, walk(value._metadata, where)]}  # noqa: SLF001
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        raise refuse(f"a {type(value).__name__}", where)

    return walk(state, name), tensors


def decode(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `encode`."""
    if isinstance(tree, list):
        return [decode(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, content),) = tree.items()
    match tag:
        case "float":
            return float(content)
        case "tensor":
            return tensors[content]
        case "array":
            return tensors[content].numpy()
        case "scalar":
            return tensors[content].numpy()[()]
        case "tuple":
            return tuple(decode(content, tensors))
        case "dict":
            return dict(decode(content, tensors))
        case "counter":
            return Counter(dict(decode(content, tensors)))
        case "module":
            state: Any = OrderedDict(decode(content[0], tensors))
            state._metadata = decode(content[1], tensors)  # noqa: SLF001
            return state
    raise ValueError(f"The checkpoint holds a value of the unknown kind {tag!r}.")


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Write a new safetensors file, wait for the disk, and return the file's size and checksum.

    Contiguous tensors on the CPU, such as a buffer's rows, are written from where they are.
    """
    file.touch(exist_ok=False)
    mode = file.stat().st_mode
    try:
        save_file(_apart(tensors), file)
    except SafetensorError as error:  # It gives the system's error only as text.
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
    file.chmod(mode)  # The library's file is private to its owner, whatever the umask says.
    with ThreadPoolExecutor(1) as pool:  # The checksum is computed while the disk works.
        synced = pool.submit(sync, file)
        checksum = _checksum(file)
        synced.result()
    return {"bytes": file.stat().st_size, "crc32": checksum}


def _apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as safetensors takes them: contiguous, and with a copy of any that overlaps."""
    found = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    end = 0
    for name, tensor in sorted(found.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < end or not tensor.numel():
            found[name] = tensor.clone()
        else:
            end = tensor.data_ptr() + tensor.nbytes
    return found


def _checksum(file: Path) -> int:
    checksum, chunk = 0, memoryview(bytearray(_CHUNK))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(chunk):
            checksum = zlib.crc32(chunk[:count], checksum)
    return checksum


def read_tensors(file: Path, size: int, crc32: int) -> dict[str, Tensor]:
    """Verify a file and read it onto the CPU. Large tensors are mapped, copy-on-write."""
    if not file.is_file():
        raise ValueError(f"{file} is missing")
    if file.stat().st_size != size:
        raise ValueError(f"{file} has {file.stat().st_size:,} bytes but was saved with {size:,}")
    if _checksum(file) != crc32:
        raise ValueError(f"{file} does not match its checksum")
    return {name: t if t.nbytes >= _MAP_FROM else t.clone() for name, t in load_file(file).items()}
