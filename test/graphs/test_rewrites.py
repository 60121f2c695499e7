"""The CPU code that stands in for torch's own."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

from rlkit.graphs import Graph, backends

X, Y = ("x",), ("y",)
VECTORS = torch.backends.cpu.get_cpu_capability()


@pytest.fixture(autouse=True)
def _inductor(monkeypatch):
    monkeypatch.setenv("RLKIT_BACKEND", "inductor")


def test_compiled_tanh_is_as_exact_as_float32_allows():
    edges = torch.tensor([0.0, 9.02, 1e20, float("inf"), float("nan")])
    x = torch.cat([torch.logspace(-30, 0, 10_000), torch.linspace(0, 12, 100_000), edges])
    x = torch.cat([x, -x])
    y = Graph(lambda leaves: {Y: leaves[X].tanh()}, compile="strict")({X: x})[Y]
    torch.testing.assert_close(y.double(), x.double().tanh(), rtol=5e-7, atol=0, equal_nan=True)
    assert y.nan_to_num().abs().max() == 1
    assert (y[x > 10] == 1).all()


def whole_numbers(*shape, dtype=torch.float32):
    """Their products and sums are exact in any order."""
    return torch.randint(-9, 10, shape).to(dtype)


def products():
    """Arguments of `addmm` and `baddbmm`, some transposed, around the edges of tiles and limits."""
    shapes = [(2, 3, 5), (7, 16, 17), (12, 33, 48), (5, 8, 64), (13, 40, 121), (4, 1025, 3)]
    for (m, k, n), flipped in itertools.product(shapes, [False, True]):
        a, b = whole_numbers(m, k), whole_numbers(k, n)
        yield (whole_numbers(m, 1), a.T, b.T) if flipped else (whole_numbers(n), a, b)
    yield whole_numbers(9, 1), whole_numbers(9, 20), whole_numbers(20, 1)
    yield whole_numbers(3, 1, 20), whole_numbers(3, 18, 7), whole_numbers(3, 20, 18)
    yield tuple(whole_numbers(6, 6, dtype=torch.float64) for _ in range(3))


def test_compiled_matrix_products_are_exact_on_whole_numbers(monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "_library_path", lambda trace: tmp_path / "library.so")
    cases = list(products())
    leaves = {(f"{i}", f"{j}"): x for i, case in enumerate(cases) for j, x in enumerate(case)}

    def multiply(leaves):
        results = {}
        for i in map(str, range(len(cases))):
            bias, a, b = (leaves[i, j] for j in "012")
            if a.shape[-1] != b.shape[-2]:  # Only a view that is taken in here reaches the code.
                a, b = a.mT, b.mT
            results[i, "biased"] = (torch.addmm if a.ndim == 2 else torch.baddbmm)(bias, a, b)
            results[i, "plain"] = a @ b
        return results | {("scaled",): torch.addmm(bias.float(), a.float(), b.float(), alpha=2)}

    found = Graph(multiply, compile="strict")(leaves)
    expected = multiply({key: value.double() for key, value in leaves.items()})
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)
    if VECTORS in ("AVX2", "AVX512") and sys.platform == "linux":
        assert b"rlkit12_GLOBAL__N_18multiply" in (tmp_path / "library.so").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(VECTORS != "AVX512", reason="the quick test has the narrower vectors")
def test_they_are_with_narrower_vectors_too():
    test = f"{__file__}::test_compiled_matrix_products_are_exact_on_whole_numbers"
    narrow = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    subprocess.run([sys.executable, "-m", "pytest", test], env=narrow, check=True)
