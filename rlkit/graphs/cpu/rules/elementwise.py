"""Arithmetic, comparisons and logic."""

import functools
import math
import operator
from typing import Any

import torch

from rlkit.graphs.cpu import maths
from rlkit.graphs.cpu.ir import Lanes, Status
from rlkit.graphs.cpu.rules.table import LeftToTorch, rule
from rlkit.graphs.cpu.values import Formula, View, apply, constant
from rlkit.graphs.layout import Geometry

EXP_COST = 20  # Roughly, the instructions of an exponential and its relatives.


def typed(operand: Any, dtype: torch.dtype) -> View:
    """A view or a Python number, as a view of that dtype."""
    return operand.to(dtype) if isinstance(operand, View) else constant(operand, dtype)


def compute(out: Geometry, function: Formula, *operands: Any, **options: Any) -> View:
    """`function` in the result's dtype, or in a wider one that an in-place operator was given."""
    dtypes = (each.dtype for each in operands if isinstance(each, View) and each.ndim)
    dtype = functools.reduce(torch.promote_types, dtypes, out.dtype)
    return apply(function, *(typed(each, dtype) for each in operands), **options)


def formula(names: str, function: Formula, cost: int = 1) -> None:
    """Enter the rule of operators whose arguments are all operands."""
    rule(names)(lambda out, *operands: compute(out, function, *operands, cost=cost))


def _library(name: str) -> Formula:
    return lambda x, *others: x.libm(name, *others)


def _rounding(name: str) -> Formula:
    return lambda x: x.intrinsic(name) if x.is_float else x


def sign(x: Lanes) -> Lanes:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _lerp(start: Lanes, end: Lanes, weight: Lanes) -> Lanes:
    near = abs(weight) < 0.5  # From the nearer end, so that both ends are exact.
    return near.where(weight, weight - 1).fma(end - start, near.where(start, end))


def _logaddexp(a: Lanes, b: Lanes) -> Lanes:
    gap = a.eq(b).where(0, -abs(a - b))  # Equal infinities have no difference.
    return maths.maximum(a, b) + maths.log1p(maths.exp(gap))


def _xlogy(x: Lanes, y: Lanes) -> Lanes:
    return (x.eq(0) & ~maths.isnan(y)).where(0, x * maths.log(y))


formula("mul.Tensor mul.Scalar", operator.mul)
formula("div.Tensor div.Scalar", operator.truediv, 4)
formula("neg", operator.neg)
formula("abs", abs)
formula("sign sgn", sign)
formula("copysign.Tensor copysign.Scalar", lambda a, b: a.intrinsic("copysign", b))
formula("reciprocal", lambda x: 1 / x, 4)
formula("sqrt", maths.sqrt, 4)
formula("rsqrt", lambda x: 1 / maths.sqrt(x), 8)
formula("maximum clamp_min.Tensor clamp_min", maths.maximum)
formula("minimum clamp_max.Tensor clamp_max", maths.minimum)
formula("lerp.Tensor lerp.Scalar", _lerp)
formula("addcmul", lambda x, a, b, value: x + value * a * b)
formula("addcdiv", lambda x, a, b, value: x + value * a / b, 4)
formula("logaddexp", _logaddexp, 2 * EXP_COST)
formula("xlogy.Tensor xlogy.Scalar_Other", _xlogy, EXP_COST)
formula("log2", lambda x: x.libm("log2"), EXP_COST)
formula("bitwise_not", operator.invert)
formula("round", _rounding("rint"))
for _name in ("floor", "ceil", "trunc"):
    formula(_name, _rounding(_name))
for _name in ("and", "or", "xor"):
    formula(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar", getattr(operator, f"__{_name}__"))
for _name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid"):
    formula(_name, getattr(maths, _name), EXP_COST)
for _name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh"):
    formula(_name, _library(_name), EXP_COST)
for _name in ("acosh", "atanh", "erf", "erfc", "exp2", "log10", "hypot"):
    formula(_name, _library(_name), EXP_COST)


def _scaled(out: Geometry, x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else compute(out, operator.mul, x, alpha)


@rule("add.Tensor add.Scalar")
def _add(out: Geometry, a: Any, b: Any, alpha: Any) -> View:
    return compute(out, operator.add, a, _scaled(out, b, alpha))


@rule("sub.Tensor sub.Scalar")
def _sub(out: Geometry, a: Any, b: Any, alpha: Any) -> View:
    return compute(out, operator.sub, a, _scaled(out, b, alpha))


rule("rsub.Tensor rsub.Scalar")(lambda out, a, b, alpha: _sub(out, b, a, alpha))


@rule("clamp clamp.Tensor")
def _clamp(out: Geometry, x: View, low: Any, high: Any) -> View:
    x = x if low is None else compute(out, maths.maximum, x, low)
    return x if high is None else compute(out, maths.minimum, x, high)


def _divide(a: Lanes, b: Lanes, floored: bool) -> tuple[Lanes, Lanes]:
    """The whole quotient and the remainder."""
    if a.is_float:
        rest = a % b
        quotient = b.eq(0).where(a / b, ((a - rest) / b).intrinsic("rint"))
    else:
        a.f.leave_if(b.eq(0), Status.ZERO_DIVISION)
        flips = (b < 0) & b.eq(-1)  # The lowest integer over -1 would trap.
        safe = flips.where(1, b)
        quotient, rest = flips.where(-a, a / safe), a % safe
    if not floored:
        return quotient, rest
    lower = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return lower.where(quotient - 1, quotient), lower.where(rest + b, rest)


def _division(out: Geometry, a: Any, b: Any, floored: bool, part: int) -> View:
    real = out.dtype.is_floating_point
    if real and part == 0 and not floored:
        return compute(out, lambda a, b: (a / b).intrinsic("trunc"), a, b)
    may_fail = not real and (isinstance(b, View) or b == 0)
    return compute(out, lambda a, b: _divide(a, b, floored)[part], a, b, alone=may_fail, cost=8)


@rule("div.Tensor_mode div.Scalar_mode")
def _div(out: Geometry, a: Any, b: Any, mode: str | None) -> View:
    if mode is None:
        return compute(out, operator.truediv, a, b)
    return _division(out, a, b, mode == "floor", 0)


rule("floor_divide floor_divide.Scalar")(lambda out, a, b: _division(out, a, b, True, 0))
rule("remainder.Tensor remainder.Scalar")(lambda out, a, b: _division(out, a, b, True, 1))
rule("fmod.Tensor fmod.Scalar")(lambda out, a, b: _division(out, a, b, False, 1))

_POWERS: dict[float, Formula] = {
    0: lambda x: x.f.constant(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: maths.sqrt,
    -0.5: lambda x: 1 / maths.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _pow(out: Geometry, base: Any, exponent: Any) -> View:
    if not isinstance(exponent, View) and exponent in _POWERS:
        return compute(out, _POWERS[exponent], base)
    if not out.dtype.is_floating_point:
        raise LeftToTorch
    return compute(out, _library("pow"), base, exponent, cost=EXP_COST)


@rule("logit")
def _logit(out: Geometry, x: View, eps: float | None) -> View:
    x = x if eps is None else _clamp(out, x, eps, 1 - eps)
    return compute(out, lambda x: maths.log(x / (1 - x)), x, cost=EXP_COST)


@rule("logit_backward")
def _logit_backward(out: Geometry, grad: View, x: View, eps: float | None) -> View:
    def slope(grad: Lanes, x: Lanes) -> Lanes:
        inside = (x >= (eps or 0)) & (x <= 1 - (eps or 0))
        return inside.where(grad / (x * (1 - x)), math.nan if eps is None else 0)

    return compute(out, slope, grad, x, cost=8)


@rule("nan_to_num")
def _nan_to_num(_: Geometry, x: View, nan: Any, high: Any, low: Any) -> View:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    high, low = largest if high is None else high, -largest if low is None else low

    def replaced(x: Lanes) -> Lanes:
        bounded = x.eq(math.inf).where(high, x.eq(-math.inf).where(low, x))
        return maths.isnan(x).where(nan or 0, bounded)

    return apply(replaced, x, cost=6)


@rule("where.self")
def _where(out: Geometry, condition: View, yes: Any, no: Any) -> View:
    choices = typed(yes, out.dtype), typed(no, out.dtype)
    return apply(Lanes.where, condition.to(torch.bool), *choices, dtype=out.dtype)


rule("masked_fill.Scalar masked_fill.Tensor")(lambda out, x, mask, to: _where(out, mask, to, x))


def _compare(function: Formula, _: Geometry, a: View, b: Any) -> View:
    # Promotion asks only for a dtype, and whether a tensor has any dimension.
    stand_ins = (
        torch.empty((0,) if x.ndim else (), dtype=x.dtype) if isinstance(x, View) else x
        for x in (a, b)
    )
    dtype = torch.result_type(*stand_ins)
    return apply(function, typed(a, dtype), typed(b, dtype), dtype=torch.bool)


def _logical(function: Formula, _: Geometry, *operands: View) -> View:
    return apply(function, *(view.to(torch.bool) for view in operands))


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _method = getattr(Lanes, _name, None) or getattr(operator, _name)
    rule(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_compare, _method))
for _name in ("and", "or", "xor"):
    rule(f"logical_{_name}")(functools.partial(_logical, getattr(operator, f"__{_name}__")))
rule("logical_not")(functools.partial(_logical, operator.invert))
rule("isnan")(lambda _, x: apply(maths.isnan, x, dtype=torch.bool))


@rule("isinf")
def _isinf(_: Geometry, x: View) -> View:
    if not x.dtype.is_floating_point:
        return constant(False, torch.bool)
    return apply(lambda x: abs(x).eq(math.inf), x, dtype=torch.bool)
