import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from rlkit._tracing import tracing
from rlkit.returns import gae, td0_return, td1_return, td_lambda_return, vtrace


@pytest.fixture(params=["numba", "torch"])
def _scan(request):
    if request.param == "numba":
        yield
    else:
        with tracing():
            yield


both_scans = pytest.mark.usefixtures("_scan")


def column(*values):
    return torch.tensor(values).unsqueeze(-1)


def steps(*shape, dtype=torch.float64):
    done = torch.rand(*shape, 1) < 0.2
    reward, value, next_value = torch.randn(3, *shape, 1, dtype=dtype)
    terminated = done & (torch.rand(*shape, 1) < 0.5)
    return {
        "reward": reward,
        "value": value,
        "next_value": next_value,
        "done": done,
        "terminated": terminated,
    }


def without_value(data):
    return {name: x for name, x in data.items() if name != "value"}


def forward_sum(data, gamma, lmbda):
    """GAE by its definition, as a weighted sum of later errors, over `[envs, time, 1]`."""
    gamma = torch.as_tensor(gamma, dtype=torch.float64).expand(data["reward"].shape)
    delta = data["reward"] + gamma * data["next_value"] * ~data["terminated"] - data["value"]
    out = torch.zeros_like(delta)
    for env in range(delta.shape[0]):
        for start in range(delta.shape[1]):
            weight = 1.0
            for t in range(start, delta.shape[1]):
                out[env, start] += weight * delta[env, t]
                weight = weight * gamma[env, t] * lmbda
                if data["done"][env, t]:
                    break
    return out


@both_scans
@pytest.mark.parametrize("gamma", [0.9, torch.tensor(0.9), torch.full((3, 1), 0.9)])
@pytest.mark.parametrize(("ended", "expected"), [(False, (5.5, 10, 1)), (True, (1.45, 1, 1))])
def test_only_termination_stops_the_bootstrap(gamma, ended, expected):
    advantage, target = gae(
        reward=torch.ones(3, 1),
        value=torch.zeros(3, 1),
        next_value=column(0.0, 10.0, 0.0),
        done=column(False, True, False),
        terminated=column(False, ended, False),
        gamma=gamma,
        lmbda=0.5,
    )
    assert_close(advantage, column(*expected))
    assert_close(target, advantage)


@both_scans
@pytest.mark.parametrize("length", [1, 2, 13])
@pytest.mark.parametrize("per_step", [False, True])
def test_gae_equals_its_definition(length, per_step):
    data = steps(3, length)
    gamma = torch.rand(3, length, 1, dtype=torch.float64) if per_step else 0.9
    advantage, target = gae(**data, gamma=gamma, lmbda=0.7)
    assert_close(advantage, forward_sum(data, gamma, 0.7))
    assert_close(target, advantage + data["value"])


@pytest.mark.cuda
def test_gae_on_a_gpu_equals_its_definition():
    data = steps(3, 13)
    advantage, _ = gae(**{name: x.cuda() for name, x in data.items()}, gamma=0.9, lmbda=0.7)
    assert_close(advantage, forward_sum(data, 0.9, 0.7).cuda())


@both_scans
@pytest.mark.parametrize(
    ("function", "lmbda"),
    [(td0_return, 0.0), (td1_return, 1.0), (partial(td_lambda_return, lmbda=0.6), 0.6)],
)
def test_td_returns_are_gae_targets_when_values_chain(function, lmbda):
    data = steps(3, 11)
    data["value"] = data["next_value"].roll(1, 1)
    expected = forward_sum(data, 0.9, lmbda) + data["value"]
    assert_close(function(**without_value(data), gamma=0.9), expected)


@both_scans
@pytest.mark.parametrize("time_dim", [1, -3])
def test_time_may_precede_agents(time_dim):
    data = steps(2, 7, 3)
    advantage, _ = gae(**data, gamma=0.9, lmbda=0.8, time_dim=time_dim)
    for agent in range(3):
        own = {name: x[:, :, agent] for name, x in data.items()}
        assert_close(advantage[:, :, agent], forward_sum(own, 0.9, 0.8))


@both_scans
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nothing_leaks_across_an_end_or_from_a_terminal_value(poison):
    data = {
        "reward": column(1.0, 1.0, poison, poison),
        "value": column(0.0, 0.0, poison, poison),
        "next_value": column(0.0, poison, poison, poison),
        "done": column(False, True, False, False),
        "terminated": column(False, True, False, False),
        "gamma": 0.5,
    }
    logs = {"log_pi": column(0.0, 0.0, poison, poison), "log_mu": torch.zeros(4, 1)}
    results = [
        *gae(**data, lmbda=1.0),
        *vtrace(**data, **logs),
        td1_return(**without_value(data)),
        td_lambda_return(**without_value(data), lmbda=1.0),
    ]
    for result in results:
        assert_close(result[:2], column(1.5, 1.0))
    assert_close(td0_return(**without_value(data))[:2], column(1.0, 1.0))


@both_scans
def test_termination_cuts_the_trace_even_if_done_is_unset():
    data = steps(2, 9)
    data["done"] = data["terminated"]
    unset = {**data, "done": torch.zeros_like(data["done"])}
    assert_close(gae(**unset, gamma=0.9, lmbda=0.9)[0], forward_sum(data, 0.9, 0.9))


@both_scans
def test_vtrace_bootstraps_a_truncation_from_its_own_episode():
    value = column(1.0, 1.0, 100.0, 100.0)
    zeros, done = torch.zeros(4, 1), column(False, True, False, False)
    advantage, _ = vtrace(
        reward=zeros,
        value=value,
        next_value=value,
        done=done,
        terminated=torch.zeros_like(done),
        log_pi=zeros,
        log_mu=zeros,
        gamma=0.9,
    )
    assert advantage[1].item() == pytest.approx(-0.1)


@both_scans
def test_vtrace_equals_the_papers_recursion():
    data = steps(12)
    log_pi, log_mu = torch.randn(2, 12, 1, dtype=torch.float64)
    advantage, target = vtrace(
        **data, log_pi=log_pi, log_mu=log_mu, gamma=0.9, rho_thresh=1.5, c_thresh=0.8
    )
    for t in range(12):
        r, v, after, done, ended = (x[t].item() for x in data.values())
        ratio, after = (log_pi - log_mu)[t].exp().item(), 0 if ended else after
        rho, c, last = min(ratio, 1.5), min(ratio, 0.8), done or t == 11
        later = 0 if last else (target - data["value"])[t + 1].item()
        assert target[t].item() == pytest.approx(v + rho * (r + 0.9 * after - v) + 0.9 * c * later)
        ahead = after if last else target[t + 1].item()
        assert advantage[t].item() == pytest.approx(rho * (r + 0.9 * ahead - v))


def test_gradients_are_exact():
    data = steps(2, 6)
    flags = {name: data.pop(name) for name in ("done", "terminated")}

    def advantage(reward, value, next_value, gamma):
        inputs = {"reward": reward, "value": value, "next_value": next_value, **flags}
        return gae(**inputs, gamma=gamma, lmbda=0.8)[0]

    inputs = [*data.values(), torch.rand(2, 6, 1, dtype=torch.float64)]
    assert torch.autograd.gradcheck(advantage, [x.clone().requires_grad_() for x in inputs])


def test_compiles_whole_and_runs_without_values():
    data, function = steps(2, 9, dtype=torch.float32), partial(gae, gamma=0.9, lmbda=0.8)
    assert_close(
        torch.compile(gae, fullgraph=True, backend="eager")(**data, gamma=0.9, lmbda=0.8),
        function(**data),
    )
    assert function(**{name: x.to("meta") for name, x in data.items()})[0].shape == (2, 9, 1)


def test_half_precision_and_empty_batches():
    data = steps(2, 5, dtype=torch.bfloat16)
    exact = {name: x.double() if x.is_floating_point() else x for name, x in data.items()}
    advantage = gae(**data, gamma=0.9, lmbda=0.8)[0]
    assert_close(advantage.double(), forward_sum(exact, 0.9, 0.8), atol=0.1, rtol=0.05)
    assert gae(**steps(2, 0), gamma=0.9, lmbda=0.8)[0].shape == (2, 0, 1)


def test_matches_torchrl():
    peer = pytest.importorskip("torchrl.objectives.value.functional")
    data = steps(4, 20, dtype=torch.float32)
    reward, value, next_value, done, terminated = data.values()
    expected = peer.generalized_advantage_estimate(
        0.9, 0.8, value, next_value, reward, done, terminated
    )
    assert_close(gae(**data, gamma=0.9, lmbda=0.8), expected)
    expected = peer.td_lambda_return_estimate(0.9, 0.8, next_value, reward, done, terminated)
    assert_close(td_lambda_return(**without_value(data), gamma=0.9, lmbda=0.8), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value": torch.zeros(4, 4)}, ValueError, r"value has shape \(4, 4\)"),
        ({"reward": torch.zeros(4, 4)}, ValueError, "unsqueeze"),
        ({"gamma": torch.ones(4, 1)}, ValueError, "gamma has shape"),
        ({"gamma": 1.5}, ValueError, "between 0 and 1"),
        ({"lmbda": torch.ones(4)}, ValueError, "one number"),
        ({"done": torch.zeros(4, 4, 1)}, TypeError, "done must be boolean"),
        ({"time_dim": -1}, ValueError, "time_dim=-1"),
        ({"time_dim": -4}, ValueError, "time_dim=-4"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        gae(**{**steps(4, 4), "gamma": 0.9, "lmbda": 0.9, **change})
