"""The processor that code is made for."""

from functools import cache
from typing import NamedTuple

from llvmlite import binding as llvm


class Target(NamedTuple):
    """LLVM's names for a processor, and the two numbers that shape every kernel."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    """How many vector registers there are."""


@cache
def host() -> Target:
    """The processor at hand."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    size = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    registers = 32 if size == 64 or triple.startswith(("aarch64", "arm64")) else 16
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), size, registers)
