"""Version 1 of the checkpoint format: a state as a JSON tree and a safetensors file."""

import json
import math
import os
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

_CHUNK = 1 << 20  # Bytes. So much stays in the cache from its copy to its checksum.
_MAP_FROM = 32 << 20
_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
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

    The library's writer wants all tensors whole on the CPU, where a GPU's buffer may not fit.
    """
    checksum = flushed = 0
    with file.open("xb") as stream:
        for data in _serialised(tensors):
            checksum = zlib.crc32(data, checksum)
            stream.write(data)
            if stream.tell() - flushed > 8 * _CHUNK and hasattr(os, "posix_fadvise"):
                with suppress(OSError):  # It starts the disk, so that fsync has little to wait for.
                    os.posix_fadvise(stream.fileno(), flushed, 0, os.POSIX_FADV_DONTNEED)
                flushed = stream.tell()
        stream.flush()
        os.fsync(stream.fileno())
        return {"bytes": stream.tell(), "crc32": checksum}


def _serialised(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """The content of the file in parts, each of which is valid until the next is asked for."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # So that all are aligned.
    layout, end = {}, 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        dtype, shape = _DTYPES[tensor.dtype], list(tensor.shape)
        layout[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(layout).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    # A private copy also keeps the checksum and the file in step if a thread edits a tensor.
    chunk = torch.empty(_CHUNK, dtype=torch.uint8, device="cpu")
    for name in names:
        for piece in _pieces(tensors[name]):
            raw = chunk[: piece.nbytes]
            raw.view(piece.dtype).view(piece.shape).copy_(piece)
            yield raw.numpy().data


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views of at most `_CHUNK` bytes that cover a tensor in row-major order."""
    if tensor.nbytes <= _CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for part in tensor.split(max(1, _CHUNK * len(tensor) // tensor.nbytes)):
            yield from _pieces(part)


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
