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
from safetensors import safe_open
from torch import Tensor

_CHUNK = 1 << 20  # Stays in the cache from the copy through the checksum to the write.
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
                return {"module": [pairs, walk(value._metadata, where)]}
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
            state._metadata = decode(content[1], tensors)
            return state
    raise ValueError(f"The checkpoint holds a value of the unknown kind {tag!r}.")


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views of at most `_CHUNK` bytes that cover a tensor in row-major order."""
    if tensor.nbytes <= _CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for part in tensor.split(max(1, _CHUNK * len(tensor) // tensor.nbytes)):
            yield from _pieces(part)


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Write a new safetensors file and return its size and checksum.

    The library's writer wants every tensor whole, contiguous and on the CPU; this one streams.
    """
    # Widest first, so that every tensor is aligned in the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    layout, end = {}, 0
    for name, tensor in ordered:
        layout[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [end, end := end + tensor.nbytes],
        }
    header = json.dumps(layout).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    checksum, handed = zlib.crc32(header), 0
    # Going through a private chunk keeps checksum and file in step if a thread edits a tensor.
    chunk = torch.empty(_CHUNK, dtype=torch.uint8, device="cpu")
    with file.open("xb") as stream:
        stream.write(header)
        for _, tensor in ordered:
            for piece in _pieces(tensor):
                raw = chunk[: piece.nbytes]
                raw.view(piece.dtype).view(piece.shape).copy_(piece)
                data = raw.numpy().data
                checksum = zlib.crc32(data, checksum)
                stream.write(data)
                if stream.tell() - handed > 8 * _CHUNK and hasattr(os, "posix_fadvise"):
                    # Starts the disk on these bytes now, so that fsync has little to wait for.
                    with suppress(OSError):
                        os.posix_fadvise(stream.fileno(), handed, 0, os.POSIX_FADV_DONTNEED)
                    handed = stream.tell()
        stream.flush()
        os.fsync(stream.fileno())
    return {"bytes": len(header) + end, "crc32": checksum}


def read_tensors(file: Path, size: int, crc32: int) -> dict[str, Tensor]:
    """Verify a file and read it onto the CPU. Large tensors are mapped, copy-on-write."""
    if not file.is_file():
        raise ValueError(f"{file} is missing")
    if file.stat().st_size != size:
        raise ValueError(f"{file} has {file.stat().st_size:,} bytes but was saved with {size:,}")
    checksum, chunk = 0, memoryview(bytearray(_CHUNK))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(chunk):
            checksum = zlib.crc32(chunk[:count], checksum)
    if checksum != crc32:
        raise ValueError(f"{file} does not match its checksum")
    with safe_open(file, framework="pt", device="cpu") as source:
        mapped = {name: source.get_tensor(name) for name in source.keys()}  # noqa: SIM118
    return {name: t if t.nbytes >= _MAP_FROM else t.clone() for name, t in mapped.items()}
