"""Functions of lanes. The common ones of float32 are plain arithmetic, so that they vectorise.

Each has a relative error below 5e-7, and gives what C's library gives for NaN and infinities.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch

from rlkit.graphs.cpu.ir import Lanes

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Added to a float32, it leaves the nearest integer in the low bits.
_EXPM1 = [1 / math.factorial(n + 1) for n in range(7)]  # (eˣ - 1) / x, for |x| < ln 2 / 2
_ATANH = [2 / (2 * n + 1) for n in range(5)]  # 2 atanh(s) / s in s², for |s| < 0.18
# tanh(x) = x P(x²) / Q(x²), fitted for the least relative error up to 9.02, past which float32
# has no value but 1. At _FLAT it is above 1, however it is rounded.
_P = (1.0, 0.133826852, 0.0034974555, 2.06357872e-05, 1.33842413e-08)
_Q = (1.0, 0.467160076, 0.0258843526, 0.000328851398, 7.79022912e-07)
_FLAT = 11.0
# Abramowitz and Stegun, 7.1.26: erfc(x) = t P(t) exp(-x²), where t = 1 / (1 + px).
_ERFC, _ERFC_P = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429), 0.3275911


def isnan(x: Lanes) -> Lanes:
    return x.ne(x)


def at_least(x: Lanes, bound: Any) -> Lanes:
    """One instruction, which keeps a NaN in `x` and ignores one in `bound`."""
    return (x < bound).where(bound, x)


def at_most(x: Lanes, bound: Any) -> Lanes:
    return (x > bound).where(bound, x)


def maximum(a: Lanes, b: Lanes) -> Lanes:
    """NaN if either is."""
    return isnan(b).where(b, at_least(a, b)) if a.is_float else at_least(a, b)


def minimum(a: Lanes, b: Lanes) -> Lanes:
    return isnan(b).where(b, at_most(a, b)) if a.is_float else at_most(a, b)


def sqrt(x: Lanes) -> Lanes:
    return x.intrinsic("sqrt")


def _polynomial(coefficients: Sequence[float], x: Lanes) -> Lanes:
    result = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = result.fma(x, coefficient)
    return result


def _float32(function: Callable[[Lanes], Lanes]) -> Callable[[Lanes], Lanes]:
    """Leave float64 to the library's function of the same name."""

    @wraps(function)
    def chosen(x: Lanes) -> Lanes:
        return function(x) if x.dtype == torch.float32 else x.libm(function.__name__)

    return chosen


@_float32
def exp(x: Lanes) -> Lanes:
    x = at_most(at_least(x, -105.0), 89.0)
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    result = _polynomial([1.0, *_EXPM1], rest)
    # Two factors, since 2ⁿ may be out of range where the result is not.
    power = (shifted.bits_as(torch.int32) << 16) >> 16  # `n`, from the low bits with its sign
    half = power >> 1
    for each in (half, power - half):
        result = result * ((each + 127) << 23).bits_as(torch.float32)
    return result


@_float32
def expm1(x: Lanes) -> Lanes:
    return (abs(x) < 0.35).where(x * _polynomial(_EXPM1, x), exp(x) - 1)


@_float32
def log(x: Lanes) -> Lanes:
    tiny = x < 2.0**-126
    bits = tiny.where(x * 2.0**24, x).bits_as(torch.int32)
    power = (bits - 0x3F3504F3) >> 23  # It leaves a factor between √½ and √2.
    factor = (bits - (power << 23)).bits_as(torch.float32)
    n = tiny.where(power - 24, power).to(torch.float32)
    s = (factor - 1) / (factor + 1)
    result = n.fma(_LN2_HIGH, n.fma(_LN2_LOW, s * _polynomial(_ATANH, s * s)))
    special = x.eq(0).where(-math.inf, (x < 0).where(math.nan, x))
    return ((x > 0) & (x < math.inf)).where(result, special)


@_float32
def log1p(x: Lanes) -> Lanes:
    rounded = 1 + x
    return (rounded.eq(1) | x.eq(math.inf)).where(x, log(rounded) * (x / (rounded - 1)))


@_float32
def tanh(x: Lanes) -> Lanes:
    x = at_most(at_least(x, -_FLAT), _FLAT)
    square = x * x
    return at_most(at_least(x * _polynomial(_P, square) / _polynomial(_Q, square), -1), 1)


def sigmoid(x: Lanes) -> Lanes:
    return 1 / (1 + exp(-x))


def log_sigmoid(x: Lanes) -> Lanes:
    return at_most(x, 0) - log1p(exp(-abs(x)))


def normal_cdf(x: Lanes) -> Lanes:
    """In float32, it is the absolute error that is below 5e-7."""
    if x.dtype != torch.float32:
        return 0.5 * (1 + (x * math.sqrt(0.5)).libm("erf"))
    t = 1 / abs(x).fma(_ERFC_P * math.sqrt(0.5), 1)
    tail = 0.5 * t * _polynomial(_ERFC, t) * exp(-0.5 * x * x)
    return (x < 0).where(tail, 1 - tail)
