"""Every return estimator, beside both of TorchRL's variants."""

import pytest
import torch

from benchmarks.harness.conditions import sized
from rlkit import returns

FUNCTIONS = {
    "gae": "generalized_advantage_estimate",
    "td0_return": "td0_return_estimate",
    "td1_return": "td1_return_estimate",
    "td_lambda_return": "td_lambda_return_estimate",
    "vtrace": "vtrace_advantage_estimate",
}
THEIR_NAMES = {"value": "state_value", "next_value": "next_state_value"}


def inputs(name, shape, per_step, device):
    reward, value, next_value, log_pi, log_mu = torch.randn(5, *shape, 1, device=device)
    done = torch.rand(*shape, 1, device=device) < 0.1
    given = {"reward": reward, "next_value": next_value, "done": done, "terminated": done}
    given["gamma"] = torch.full_like(reward, 0.99) if per_step else 0.99
    if name in ("gae", "vtrace"):
        given["value"] = value
    if name in ("gae", "td_lambda_return"):
        given["lmbda"] = 0.95
    if name == "vtrace":
        given |= {"log_pi": log_pi, "log_mu": log_mu}
    return given


@pytest.mark.parametrize("library", ["rlkit", "torchrl-loop", "torchrl-vectorised"])
@pytest.mark.parametrize("discount", ["scalar", "tensor"])
@pytest.mark.parametrize("shape", [(300, 500), (32, 512), (1, 512)], ids="{0[0]}x{0[1]}".format)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_returns(benchmark, name, shape, discount, library, device):
    benchmark.group = f"{name} {shape[0]}x{shape[1]}, {discount} discount"
    given = inputs(name, sized(shape, (2, 8)), discount == "tensor", device)
    ours = getattr(returns, name)
    expected = ours(**given)
    if library == "rlkit":
        benchmark(ours, **given)
        return
    peer = pytest.importorskip("torchrl.objectives.value.functional")
    theirs = getattr(peer, "vec_" * (library == "torchrl-vectorised") + FUNCTIONS[name], None)
    if theirs is None:
        pytest.skip("TorchRL has no such variant")
    result = benchmark(theirs, **{THEIR_NAMES.get(key, key): x for key, x in given.items()})
    torch.testing.assert_close(result, expected, atol=1e-3, rtol=1e-3)
