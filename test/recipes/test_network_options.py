"""The networks and optimisers of DroQ, SimBa and CrossQ, as the off-policy recipes build them."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlkit.modules import MonteCarloDropout, ResidualMLP
from rlkit.recipes import load_policy, make_network
from rlkit.recipes.common.registry import find_recipe
from rlkit.specs import Bounded
from rlkit.training import Learner


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """The learner of a tiny run, and its last batch."""
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)
    seen, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *given: seen.append(given) or step(*given))

    def run(algorithm, env="Pendulum-v1", **changes):
        settings = {
            "frames": 32, "num_envs": 2, "steps": 8, "hidden_sizes": (8,), "batch_size": 8,
            "init_random_frames": 16, "updates_per_frame": 0.125, "eval_episodes": 1,
            "compile": False, "progress": False, "max_episode_steps": 5, "backend": "native",
        }  # fmt: skip
        recipe = find_recipe(algorithm)
        recipe.train(recipe.defaults(env, out=str(tmp_path / "run"), **settings | changes))
        return seen[-1]

    return run


def layers(network, kind):
    return [layer for layer in network.modules() if isinstance(layer, kind)]


@pytest.mark.parametrize("algorithm", ["sac", "redq", "td3", "tqc"])
def test_droq_drops_units_in_every_call_of_a_critic_and_leaves_the_actor_plain(trained, algorithm):
    learner, batch = trained(algorithm, network="droq", droq_dropout=0.5)
    loss, dropped = learner.loss, []
    assert layers(loss.actor, MonteCarloDropout | nn.LayerNorm) == []
    for critics in loss.critics, loss.target_critics:
        layers(critics, MonteCarloDropout)[0].register_forward_hook(
            lambda layer, inputs, output: dropped.append(bool((output == 0).any()))
        )
    loss.set_extra_state(torch.tensor(0))  # The first update has the actor's term.
    loss(batch)
    assert dropped == [True] * 3


@pytest.mark.parametrize(
    ("algorithm", "env", "changes"),
    [
        ("sac", "CartPole-v1", {}),
        ("redq", "Pendulum-v1", {"num_critics": 3}),
        ("crossq", "Pendulum-v1", {}),
        ("ddpg", "Pendulum-v1", {"layer_norm": True}),
    ],
)
def test_simba_has_a_block_for_each_size_in_actor_and_critics(trained, algorithm, env, changes):
    loss = trained(algorithm, env, network="simba", critic_sizes=(4, 4), **changes)[0].loss
    (actor,), critics = layers(loss.actor, ResidualMLP), layers(loss.critics, ResidualMLP)
    assert len(critics) == loss.critics.count
    shapes = {(len(net.blocks), net.embedding.out_features) for net in critics}
    assert ((len(actor.blocks), actor.embedding.out_features), shapes) == ((1, 8), {(2, 4)})


@pytest.mark.parametrize("dueling", [False, True])
def test_dqn_takes_simbas_network(trained, dueling):
    loss = trained("dqn", "CartPole-v1", network="simba", dueling=dueling)[0].loss
    assert len(layers(loss.value_network, ResidualMLP)) == 1


def test_simba_learns_from_raw_rows_by_statistics_that_only_collecting_moves(trained, tmp_path):
    learner, batch = trained("sac", network="simba")
    torch.testing.assert_close(batch["observation"][:, :2].norm(dim=-1), torch.ones(8))
    scalers = [layer for layer in learner.loss.modules() if hasattr(layer, "std")]
    means = [scaler.mean.clone() for scaler in scalers]
    assert all(mean.all() and mean.equal(means[0]) for mean in means)
    saved = load_policy(tmp_path / "run")[0]
    seen = TensorDict(observation=batch["observation"], batch_size=[8])
    actions = learner.loss.actor(seen.copy())["action"]
    torch.testing.assert_close(saved(seen)["action"], 2 * actions)
    learner.step(batch.set("observation", batch["observation"] + 5))
    assert all(scaler.mean.equal(means[0]) for scaler in scalers)


def test_weights_decay_but_the_temperature_does_not_and_crossq_has_a_short_momentum(trained):
    learner, _ = trained("crossq", weight_decay=0.25)
    weights, scalars = learner.optimizer.param_groups
    assert isinstance(learner.optimizer, torch.optim.AdamW)
    assert (weights["weight_decay"], scalars["weight_decay"]) == (0.25, 0)
    assert [id(each) for each in scalars["params"]] == [id(learner.loss.log_alpha)]
    assert weights["betas"] == scalars["betas"] == (0.5, 0.999)


def test_crossq_acts_by_running_statistics_which_acting_leaves_alone(trained):
    learner, _ = trained("crossq", frames=64, actor_delay=3)
    counts = [
        {int(value) for key, value in part.state_dict().items() if key.endswith("tracked")}
        for part in (learner.loss.actor, learner.loss.critics)
    ]
    assert (learner.updates, counts) == (6, [{2}, {6}])


@pytest.mark.parametrize("option", ["layer_norm", "batch_renorm", "residual"])
def test_the_options_follow_the_convolutions_of_an_image(option):
    image = Bounded(0, 255, (1, 36, 36), torch.uint8)
    net = make_network([image], 3, [8], channels=[2], **{option: True})
    assert net(image.rand(5)).shape == (5, 3)
    assert any("norm" in type(layer).__name__.lower() for layer in net.modules())
