"""The activations and distances of `torch.nn`, and their gradients."""

import math
from typing import Any

from rlkit.graphs.cpu.ir import Lanes
from rlkit.graphs.cpu.maths import (
    at_least,
    at_most,
    exp,
    expm1,
    log1p,
    log_sigmoid,
    normal_cdf,
    sigmoid,
    tanh,
)
from rlkit.graphs.cpu.rules.elementwise import EXP_COST, compute, formula
from rlkit.graphs.cpu.rules.reductions import mean, total
from rlkit.graphs.cpu.rules.table import LeftToTorch, rule
from rlkit.graphs.cpu.values import Formula, View, apply
from rlkit.graphs.layout import Geometry

_MEAN, _SUM = 1, 2  # torch's numbers for a loss's reduction


def _softplus(x: Lanes, beta: Lanes, threshold: Lanes) -> Lanes:
    return (x * beta > threshold).where(x, log1p(exp(x * beta)) / beta)


def _softplus_backward(grad: Lanes, x: Lanes, beta: Lanes, threshold: Lanes) -> Lanes:
    return (x * beta > threshold).where(grad, grad * sigmoid(x * beta))


def _silu_backward(grad: Lanes, x: Lanes) -> Lanes:
    share = sigmoid(x)
    return grad * share * (1 + x * (1 - share))


def _tanh_of_softplus(x: Lanes) -> Lanes:
    """From one exponential. At 20 it is 1 in float64 too."""
    power = exp(at_most(x, 20))
    grown = power * (power + 2)
    return grown / (grown + 2)


def _mish_backward(grad: Lanes, x: Lanes) -> Lanes:
    gate = _tanh_of_softplus(x)
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def _elu(x: Lanes, alpha: Lanes, scale: Lanes, input_scale: Lanes) -> Lanes:
    return (x > 0).where(x * scale, expm1(x * input_scale) * (alpha * scale))


formula("relu", lambda x: at_least(x, 0))
formula("threshold_backward", lambda grad, x, threshold: (x <= threshold).where(0, grad))
formula("tanh_backward", lambda grad, y: grad * (1 - y * y))
formula("sigmoid_backward", lambda grad, y: grad * (1 - y) * y)
formula("leaky_relu", lambda x, slope: (x > 0).where(x, x * slope))
formula("leaky_relu_backward", lambda grad, x, slope, _: (x > 0).where(grad, grad * slope))
formula("hardtanh", lambda x, low, high: at_most(at_least(x, low), high))
formula("hardtanh_backward", lambda grad, x, low, high: ((x > low) & (x < high)).where(grad, 0))
formula("softplus", _softplus, 2 * EXP_COST)
formula("softplus_backward", _softplus_backward, EXP_COST)
formula("silu", lambda x: x / (1 + exp(-x)), EXP_COST)
formula("silu_backward", _silu_backward, EXP_COST)
formula("mish", lambda x: x * _tanh_of_softplus(x), EXP_COST)
formula("mish_backward", _mish_backward, 2 * EXP_COST)
formula("elu", _elu, EXP_COST)


@rule("elu_backward")
def _elu_backward(
    out: Geometry, grad: View, alpha: float, scale: float, rate: float, is_result: bool, x: View
) -> View:
    def slope(grad: Lanes, x: Lanes) -> Lanes:
        below = x + alpha * scale if is_result else exp(x * rate) * (alpha * scale)
        return grad * (x <= 0).where(below * rate, scale)

    return compute(out, slope, grad, x, cost=EXP_COST)


@rule("gelu")
def _gelu(out: Geometry, x: View, approximate: str) -> View:
    if approximate == "none":
        return compute(out, lambda x: x * normal_cdf(x), x, cost=EXP_COST)
    return compute(out, lambda x: 0.5 * x * (1 + _gelu_gate(x)), x, cost=EXP_COST)


@rule("gelu_backward")
def _gelu_backward(out: Geometry, grad: View, x: View, approximate: str) -> View:
    def slope(grad: Lanes, x: Lanes) -> Lanes:
        if approximate == "none":
            return grad * (normal_cdf(x) + x * exp(-0.5 * x * x) * (2 * math.pi) ** -0.5)
        gate, rate = _gelu_gate(x), math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * (x * x))
        return grad * (0.5 * (1 + gate) + 0.5 * x * (1 - gate * gate) * rate)

    return compute(out, slope, grad, x, cost=2 * EXP_COST)


def _gelu_gate(x: Lanes) -> Lanes:
    return tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))


@rule("log_sigmoid_forward")
def _log_sigmoid(_: Any, x: View) -> tuple[View, View]:
    return apply(log_sigmoid, x, cost=2 * EXP_COST), apply(lambda x: exp(-abs(x)), x, cost=EXP_COST)


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(out: Geometry, grad: View, x: View, _: View) -> View:
    return compute(out, lambda grad, x: grad * sigmoid(-x), grad, x, cost=EXP_COST)


def _reduced(each: View, reduction: int) -> View:
    if reduction not in (_MEAN, _SUM):
        return each
    return (mean if reduction == _MEAN else total)(each, range(each.ndim)).fitted(())


def _distance(name: str, value: Formula, slope: Formula) -> None:
    """Enter a loss of the error and of any further arguments, and its gradient."""

    @rule(name)
    def forward(out: Geometry, x: View, target: View, reduction: int, *rest: float) -> View:
        each = compute(out, lambda x, target: value(x - target, *rest), x, target, cost=5)
        return _reduced(each, reduction)

    @rule(f"{name}_backward")
    def backward(
        out: Geometry, grad: View, x: View, to: View, reduction: int, *rest: float
    ) -> View:
        share = 1 / x.numel if reduction == _MEAN else 1
        return compute(out, lambda g, x, to: slope(x - to, *rest) * share * g, grad, x, to, cost=5)


def _huber(error: Lanes, delta: float) -> Lanes:
    return (abs(error) < delta).where(0.5 * error * error, delta * (abs(error) - 0.5 * delta))


def _smooth_l1(error: Lanes, beta: float) -> Lanes:
    return (abs(error) < beta).where(0.5 * error * error / beta, abs(error) - 0.5 * beta)


_distance("mse_loss", lambda error: error * error, lambda error: 2 * error)
_distance("huber_loss", _huber, lambda error, delta: at_most(at_least(error, -delta), delta))
_distance("smooth_l1_loss", _smooth_l1, lambda error, beta: at_most(at_least(error / beta, -1), 1))


@rule("binary_cross_entropy_with_logits")
def _cross_entropy(out: Geometry, x: View, target: View, weight: Any, bias: Any, how: int) -> View:
    if weight is not None or bias is not None:
        raise LeftToTorch
    each = compute(out, lambda x, p: (1 - p) * x - log_sigmoid(x), x, target, cost=2 * EXP_COST)
    return _reduced(each, how)
