"""Policies with dropout, batch norm, weight norms and `torch.compile`."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from rlkit.collectors import Collector, InferencePolicy, evaluate
from rlkit.envs import Predictor, TransformedEnv, VecNorm, make_env
from rlkit.modules import Actor
from rlkit.training import export_policy

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


def pendulum(backend="gymnasium"):
    return make_env("Pendulum-v1", 1, backend, seed=0, max_episode_steps=5)


def noisy_actor(env):
    torch.manual_seed(0)
    layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1), nn.Tanh()
    layers[1].running_mean.normal_()
    parametrizations.spectral_norm(layers[0])
    nn.utils.spectral_norm(layers[3])
    return Actor(nn.Sequential(*layers), env.action_spec)


def in_eval_mode(actor, data):
    with torch.no_grad():
        return copy.deepcopy(actor).eval()(data.reshape(-1).select("observation"))["action"]


def collect(env, actor, **options):
    return torch.cat(list(Collector(env, actor, frames_per_batch=3, total_frames=9, **options)), -1)


@pytest.mark.parametrize(
    ("backend", "play"),
    [
        ("gymnasium", lambda env, actor: env.rollout(4, actor)),
        ("gymnasium", lambda env, actor: env.rollout(4, actor.forward)),
        ("gymnasium", lambda env, actor: env.rollout(4, InferencePolicy(actor, env, frozen=False))),
        ("gymnasium", collect),
        ("gymnasium", partial(collect, compile="strict")),
        ("native", partial(collect, compile="strict")),
    ],
    ids=["rollout", "method", "inference", "eager", "compiled", "native"],
)
def test_layers_act_in_evaluation_mode_and_are_put_back(backend, play):
    env = pendulum(backend)
    actor = noisy_actor(env)
    before = copy.deepcopy(actor)
    data = play(env, actor)
    torch.testing.assert_close(data["action"][0], in_eval_mode(before, data), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(actor.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert all(layer.training for layer in actor.modules())


def test_so_they_do_in_a_random_start_a_prediction_and_an_evaluation():
    env = pendulum()
    actor = noisy_actor(env)
    before = copy.deepcopy(actor)
    data = collect(env, actor, init_random_frames=9)[0, :1]
    action = Predictor(actor, env.specs).predict(data["observation"][0].numpy())
    assert action == pytest.approx(in_eval_mode(before, data)[0].numpy())
    scores = [evaluate(env, each, 1, seed=0)["return"] for each in (actor, before.eval())]
    assert scores[0].equal(scores[1])
    torch.testing.assert_close(actor.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert all(layer.training for layer in actor.modules())


def test_modes_are_put_back_after_an_error():
    env = pendulum()
    actor = noisy_actor(env)
    actor.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        env.rollout(1, actor)
    assert all(layer.training for layer in actor.modules())


def test_a_shared_policy_trains_with_whatever_holds_it_but_its_transforms_do_not():
    env = TransformedEnv(pendulum(), VecNorm())
    actor = noisy_actor(env).eval()
    shared, frozen = (InferencePolicy(actor, env, frozen=each) for each in (False, True))
    nn.ModuleList([shared, frozen]).train()
    assert all(layer.training for layer in actor.modules())
    assert not any(part.training for part in (*shared.transform.modules(), *frozen.modules()))


def all_at_once(net):
    parametrizations.weight_norm(net[0]), parametrizations.spectral_norm(net[1])
    nn.utils.weight_norm(net[2]), nn.utils.spectral_norm(net[3])
    return torch.compile(net, backend="eager")


def test_wrapped_networks_are_frozen_and_exported(tmp_path):
    env = TransformedEnv(pendulum(), VecNorm())
    sizes = [(3, 4), (4, 4), (4, 4), (4, 1)]
    net = nn.Sequential(*(nn.Linear(*each) for each in sizes), nn.Dropout(0.5), nn.Tanh())
    actor, raw = Actor(all_at_once(net), env.action_spec), pendulum().rollout(4)[0]
    env.rollout(5)
    seen = env.transform.eval()(raw).select("observation")
    with torch.compiler.set_stance("force_eager"):
        actor(seen.copy())  # With gradients, which leaves computed weights on the older norms.
        frozen = Collector(env, actor, frames_per_batch=1).inference_policy()
    export_policy(actor, tmp_path / "policy.pt2", env)
    assert net.training
    with torch.compiler.set_stance("force_eager"):  # Compiling here would only take time.
        expected = actor.eval()(seen)["action"].detach()
        for weight in actor.parameters():
            weight.data.add_(1)
        torch.testing.assert_close(frozen(raw.select("observation"))["action"], expected)
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    torch.testing.assert_close(exported(observation=raw["observation"])["action"], expected)
