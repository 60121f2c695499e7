import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit._moments import RunningMoments
from rlkit._tracing import tracing
from rlkit.envs import SerialEnv, TransformedEnv, VecNorm, make_env
from rlkit.specs import Composite, Unbounded
from rlkit.testing import CountingEnv
from rlkit.training import load, save


def normalised(key, norm, **options):
    spec = Composite({key: Unbounded(1)})
    return TransformedEnv(CountingEnv(observation_spec=spec, **options), norm)


@pytest.mark.parametrize("key", ["observation", ("deep", "x")])
@pytest.mark.parametrize("joined", [False, True])
def test_statistics_survive_a_save(key, joined, tmp_path):
    norm, fresh = VecNorm([key]), VecNorm([key])
    normalised(key, norm)
    norm(TensorDict({key: torch.tensor([[0.0], [2.0], [4.0], [6.0]])}, [4]))
    save(tmp_path / "saved", norm=norm)
    if joined:
        normalised(key, fresh, batch_size=(5,))
    load(tmp_path / "saved", norm=fresh)
    value = normalised(key, fresh.eval(), start=8).reset()[key]
    assert value.item() == pytest.approx(2.23607, abs=1e-5)


def test_the_final_observation_is_normalised_too_and_eval_freezes():
    norm = VecNorm()
    env = normalised("observation", norm, length=3, start=11).eval()
    norm.statistics().mean.fill_(10), norm.statistics().var.fill_(4)
    data = env.rollout(4, break_when_any_done=False)
    assert data["next", "observation"].flatten().tolist() == [1, 1.5, 2, 1]
    assert norm.statistics().count == 0


@pytest.mark.parametrize("backend", ["gymnasium", "envpool", "native"])
def test_statistics_are_those_of_every_observation_and_discounted_return(backend):
    norm = VecNorm(["observation", "reward"], gamma=0.9, clip=None)
    raw, data = (
        TransformedEnv(make_env("CartPole-v1", 3, backend), *transforms)
        for transforms in ([], [norm])
    )
    raw.set_seed(0), data.set_seed(0)
    raw, data = (env.rollout(61, break_when_any_done=False) for env in (raw, data))
    assert not raw["next", "done"][:, -1].any()
    seen = torch.cat([raw["observation"][raw["is_init"][..., 0]], *raw["next", "observation"]])
    moments = norm.statistics()
    assert moments.count == len(seen)
    np.testing.assert_allclose(moments.mean, seen.double().mean(0), rtol=1e-9)
    np.testing.assert_allclose(moments.var, seen.double().var(0, correction=0), rtol=1e-9)
    returns, running = [], np.zeros(3)
    for td in raw.unbind(1):
        running = 0.9 * running * ~td["is_init"][:, 0].numpy() + 1
        returns.append(running)
    np.testing.assert_allclose(data["next", "reward"][:, -1], 1 / np.std(returns), rtol=1e-6)


@pytest.mark.parametrize("traced", [False, True])
def test_non_finite_samples_are_left_out(traced):
    moments = RunningMoments((2,))
    batches = [[[0, 0], [math.nan, 9]], [[math.inf, 9]], [2, 4]]
    for batch in map(torch.tensor, batches):
        if traced:
            with tracing():
                moments.update(batch)
        else:
            moments.update(batch)
    assert (moments.count, moments.mean.tolist(), moments.var.tolist()) == (2, [1, 2], [1, 4])


def test_a_large_offset_costs_no_precision():
    moments = RunningMoments(())
    for value in [1e9, 1e9 + 2] * 50:
        moments.update(torch.tensor(value, dtype=torch.float64))
    assert moments.var.item() == pytest.approx(1, rel=1e-6)


def test_two_sets_of_statistics_merge():
    moments = RunningMoments(())
    moments.update(torch.zeros(1000))
    moments.merge(*torch.tensor([1000, 2, 0], dtype=torch.float64))
    assert (moments.count, moments.mean, moments.var) == (2000, 1, 1)


def test_an_observations_statistics_stop_at_until():
    norm = VecNorm(until=3)
    data = normalised("observation", norm, length=4, start=11).rollout(6, break_when_any_done=False)
    assert (norm.statistics().count, norm.statistics().mean) == (3, 12)
    assert data["next", "observation"][-1] == pytest.approx(1 / (2 / 3) ** 0.5)


def test_one_normaliser_per_member_is_warned_about():
    with pytest.warns(UserWarning, match="Put it around the batch"):
        SerialEnv(2, lambda: TransformedEnv(CountingEnv(), VecNorm()))


def test_keys_and_shapes_must_fit():
    with pytest.raises(KeyError, match='no "pixels" among "observation", "reward"'):
        TransformedEnv(CountingEnv(), VecNorm(["pixels"]))
    norm = VecNorm()
    TransformedEnv(CountingEnv(), norm)
    with pytest.raises(ValueError, match=r"statistics of shape \(1,\)"):
        TransformedEnv(CountingEnv(observation_spec=Unbounded(2)), norm)
    with pytest.raises(ValueError, match='"observation" was saved'):
        VecNorm(["other"]).load_state_dict(norm.state_dict())
