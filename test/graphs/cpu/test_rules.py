"""Each lowering against eager torch."""

import math

import pytest
import torch
from engine_checks import HOST, TARGETS, Draws, agrees, on_engine, traced
from operator_samples import SAMPLES, UNDEFINED
from torch._subclasses.fake_tensor import FakeTensorMode

from rlkit.graphs.cpu import executable, loading
from rlkit.graphs.cpu.rules import RULES
from rlkit.graphs.cpu.target import Target

# Whether these make NaN or an infinity of an infinity depends on the order of their terms.
BLURRED = {"native_layer_norm_backward", "_softmax_backward_data", "lerp.Tensor", "lerp.Scalar"}
BLURRED |= {"native_layer_norm", "logit_backward"}
SUMS = ("mm", "mv", "dot", "sum", "norm", "backward_data", "add")


def operator(name, in_place=False):
    packet, _, overload = name.partition(".")
    return getattr(
        getattr(torch.ops.aten, packet + "_" * in_place, None), overload or "default", None
    )


def valid_call(name, draws):
    """A call that eager torch accepts. One in four changes its first argument, if it can."""
    draw, dtypes = SAMPLES[name]
    for _ in range(200):
        known = len(draws.bases)
        others, draws.bases = draws.bases, []  # A call shares memory only with itself.
        args = draw(draws, draws.shape(), draws.choice(dtypes))
        kwargs = args.pop() if isinstance(args[-1], dict) else {}
        in_place = (draws.random() < 0.25 or name == "copy") and operator(name, True)
        call = in_place or operator(name) or operator(name, True), args, kwargs
        try:
            if call[0]._schema.is_mutable and overlaps(args):
                raise RuntimeError
            function = draws.calling([call])
            real = function(*(base.clone() for base in draws.bases))
            with FakeTensorMode() as mode:  # What torch cannot trace never reaches the engine.
                fake = function(*map(mode.from_tensor, draws.bases))
            if any(a.numel() and a.shape != b.shape for a, b in zip(real, fake, strict=True)):
                raise RuntimeError
            return call
        except (RuntimeError, IndexError, ZeroDivisionError):
            draws.bases.clear()
        finally:
            draws.bases = others[:known] + draws.bases
    raise AssertionError(f"torch refuses every sample of {name}.")


def overlaps(args):
    """torch does not define a write to what is read elsewhere, or to one place twice."""
    first, *rest = (x for x in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(x))
    return 0 in first.stride() or any(x._base is first._base for x in rest)


def check_rule(name, seed, count, targets):
    draws = Draws(f"{name} {seed}")
    torch.manual_seed(seed)
    calls = [valid_call(name, draws) for _ in range(count)]
    tolerance = 2e-4 if any(word in name for word in SUMS) else 2e-5
    left = agrees(draws.calling(calls), draws.bases, targets, tolerance, blur=name in BLURRED)
    assert len(left) < count


def test_every_rule_has_samples():
    assert RULES.keys() == SAMPLES.keys() | UNDEFINED


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_rule_agrees_with_torch(name):
    check_rule(name, 0, 4, TARGETS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_rule_agrees_with_torch_on_many_samples(name):
    for seed in range(1, 9):
        check_rule(name, seed, 10, [TARGETS[seed % len(TARGETS)]])


def test_what_is_empty_can_be_filled():
    def function(x):
        made = torch.empty(3), torch.empty_like(x), x.new_empty(2), x.new_empty_strided([3], [1])
        return [each.copy_(x[0]) for each in (*made, torch.empty_strided([2, 3], [1, 2]))]

    assert agrees(function, [torch.randn(3)]) == []


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid"])
def test_a_polynomial_is_accurate_over_all_of_float32(name):
    every = torch.arange(-(2**31), 2**31, 9973).int().view(torch.float32)
    x = torch.cat(
        [every, torch.linspace(-110, 110, 100_000), torch.tensor([math.inf, -math.inf, 0])]
    )
    exact = getattr(x.double(), name)().float()
    for _, (got,), _ in on_engine(lambda x: [getattr(x, name)()], [x]):
        torch.testing.assert_close(got, exact, rtol=5e-7, atol=1e-38, equal_nan=True)
        if name == "tanh":
            assert got.nan_to_num().abs().max() == 1
            assert (got[x.abs() > 11].abs() == 1).all()


def test_a_long_sum_keeps_its_digits():
    x = torch.full((1_000_003, 2), 0.1)
    assert agrees(lambda x: [x.sum(), x.mean(0), x[:, 0].sum()], [x], [HOST], 1e-6) == []


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_the_lowest_integer_over_minus_one_does_not_trap(dtype):
    a, b = torch.full((9,), torch.iinfo(dtype).min, dtype=dtype), torch.full((9,), -1, dtype=dtype)
    for _, (quotient, rest), _ in on_engine(lambda a, b: [a // b, a % b], [a, b]):
        assert quotient.equal(a)
        assert not rest.any()


OTHERS = [
    Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 16, 32),
    Target("arm64-apple-darwin", "apple-m1", "+neon", 16, 32),
    Target("x86_64-pc-windows-msvc", "skylake-avx512", "", 64, 32),
]


@pytest.mark.parametrize("other", OTHERS, ids=lambda each: each.cpu)
def test_code_is_made_for_other_processors(other, monkeypatch):
    loading.llvm.initialize_all_targets()
    loading.llvm.initialize_all_asmprinters()
    try:
        loading.llvm.Target.from_triple(other.triple)
    except RuntimeError:
        pytest.skip("this build of llvmlite lacks the target")
    objects = []

    def load(functions, target):
        objects.append(loading.machine_code(functions, target))
        return [loading.Routine(0, None)] * len(functions)

    draws, names = Draws(0), [*list(SAMPLES)[::9], "mm", "addmm", "bmm"]
    made = traced(draws.calling([valid_call(name, draws) for name in names]), draws.bases)
    monkeypatch.setattr(executable, "load", load)
    monkeypatch.setattr(executable.machine, "host", lambda: other)
    executable.Executable(made.graph)
    assert b"kernel20" in objects[0]
