import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from rlkit.modules import MLP, QMixer, QValueActor
from rlkit.objectives import QMixLoss, SoftUpdate, team_reward
from rlkit.specs import Categorical, Composite
from rlkit.testing import check_loss
from rlkit.training import Learner

GROUPS = {"scouts": (2, 3), "tank": (1, 4)}  # Agents and actions.


def actor(group, net, agents, actions):
    spec = Composite({group: Composite(action=Categorical(actions, agents), shape=agents)})
    return QValueActor(net, spec, in_keys=[(group, "observation")])


def random_mixer(*sizes, **options):
    mixer = QMixer(*sizes, **options)
    for weight in mixer.parameters():
        nn.init.normal_(weight, std=0.5)
    return mixer


def team(mixes=True):
    torch.manual_seed(0)
    actors = [actor(name, MLP(3, n, [8]), agents, n) for name, (agents, n) in GROUPS.items()]
    return QMixLoss(actors, random_mixer(5, 3, width=4, hyper_sizes=[4]) if mixes else None)


def transitions(*shape, groups=GROUPS):
    torch.manual_seed(1)
    ended = torch.rand(*shape, 1)
    after = {"reward": torch.randn(*shape, 1), "done": ended < 0.4, "terminated": ended < 0.2}
    batch = TensorDict(next=after, batch_size=shape)
    for step in batch, batch["next"]:
        step["state"] = torch.randn(*shape, 5)
        for name, (agents, _) in groups.items():
            rows = (*shape, agents)
            step[name] = TensorDict(observation=torch.randn(*rows, 3), batch_size=rows)
    for name, (agents, actions) in groups.items():
        batch[name, "action"] = torch.randint(actions, (*shape, agents))
    return batch


def results(loss, batch):
    out = dict(loss(batch))
    return out, torch.autograd.grad(out["loss"], [p for p in loss.parameters() if p.requires_grad])


class Scaled(nn.Module):
    """Its outputs are its inputs, times weights."""

    def __init__(self, size=2):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, observation):
        return self.weight * observation


class StateTimesSum(Scaled):
    def forward(self, state, values):
        return self.weight * state * values.sum(-1, keepdim=True) + state


def one_step(**flags):
    """Two agents take actions worth 1 and 4. The next are worth 8 or 2, and 16 or 32."""
    now = {"observation": [[[1.0, 2.0], [3.0, 4.0]]], "action": [[0, 1]]}
    later = {"observation": [[[8.0, 2.0], [16.0, 32.0]]]}
    for name, values in flags.items():
        (now if name == "active" else later)[name] = torch.tensor(values).reshape(1, 2, -1).bool()
    after = {"agents": TensorDict(later, [1, 2]), "state": [[3.0]], "reward": [[100.0]]}
    after["terminated"] = [[False]]
    return TensorDict(agents=TensorDict(now, [1, 2]), state=[[2.0]], next=after, batch_size=1)


def by_hand(mixer=None, **options):
    return QMixLoss(actor("agents", Scaled(), 2, 2), mixer, gamma=0.5, **options)


@pytest.mark.parametrize(
    ("flags", "value", "next_value"),
    [
        ({}, 1 + 4, 8 + 32),
        ({"action_mask": [[0, 1], [1, 0]]}, 1 + 4, 2 + 16),
        ({"terminated": [1, 0]}, 1 + 4, 32),
        ({"done": [1, 0], "terminated": [0, 0]}, 1 + 4, 8 + 32),
        ({"active": [1, 0], "terminated": [0, 0]}, 1, 8),
    ],
)
def test_vdn_sums_the_best_legal_values_of_the_agents_that_are_there(flags, value, next_value):
    out, error = by_hand()(one_step(**flags)), 100 + 0.5 * next_value - value
    assert (out["td_error"].item(), out["loss"].item()) == (error, error**2)


@pytest.mark.parametrize(("double_dqn", "next_value"), [(True, 2 + 33), (False, 8 + 320)])
def test_the_online_network_picks_what_the_target_scores(double_dqn, next_value):
    loss, batch = by_hand(double_dqn=double_dqn), one_step()
    batch["next", "agents", "observation"][0] = torch.tensor([[0.8, 2.0], [32.0, 33.0]])
    loss.target_value_networks[0].net.weight[0] = 10
    assert loss(batch)["td_error"].item() == 100 + 0.5 * next_value - 5


def test_the_mixer_has_a_target_which_reads_the_next_state():
    loss = by_hand(StateTimesSum(1))
    loss.mixer.weight.data.fill_(2)
    assert loss(one_step())["td_error"].item() == 100 + 0.5 * (3 * 40 + 3) - (2 * 2 * 5 + 2)
    SoftUpdate(loss, tau=0.25).step()
    assert loss.target_mixer.weight == 1.25


def test_a_team_of_nobody_is_worth_nothing_whatever_the_mixer_says():
    batch = one_step(active=[0, 1], terminated=[0, 1])
    assert by_hand(StateTimesSum(1))(batch)["td_error"].item() == 100 - (2 * 4 + 2)


def test_the_teams_reward_is_the_sum_of_its_groups_means():
    batch = transitions(1)
    batch["next", "scouts", "reward"] = torch.tensor([[[2.0], [torch.nan]]])
    batch["scouts", "active"] = torch.tensor([[[True], [False]]])
    batch["next", "tank", "reward"] = batch["next", "tank", "cost"] = torch.tensor([[[10.0]]])
    keys = [("scouts", "reward"), ("tank", "reward"), ("tank", "cost")]
    assert team_reward(batch, keys)["next", "reward"].tolist() == [[11]]


def test_the_mixer_is_monotonic_and_only_its_weights_lose_their_sign():
    torch.manual_seed(0)
    mixer, values = random_mixer(5, 3), (5 * torch.randn(256, 3)).requires_grad_()
    assert torch.autograd.grad(mixer(torch.randn(256, 5), values).sum(), values)[0].min() >= 0
    mixer = QMixer(1, 2, width=1, hyper_sizes=())
    nets = mixer.first_weight, mixer.first_bias, mixer.second_weight, mixer.state_value
    for net, constant in zip(nets, (-2.0, -1.0, -3.0, -10.0), strict=True):
        net.layers[-1].weight.data.zero_(), net.layers[-1].bias.data.fill_(constant)
    assert mixer(torch.ones(1), torch.tensor([1.0, 2.0])) == 3 * (2 * 3 - 1) - 10


def test_a_new_mixer_is_close_to_a_sum():
    values = 1 + torch.rand(8, 3)
    assert_close(QMixer(5, 3)(torch.randn(8, 5), values)[:, 0], values.sum(-1), rtol=0.1, atol=0)


@pytest.mark.parametrize("mixes", [False, True])
def test_the_loss_and_its_gradients_equal_torchrls(mixes):
    peer = pytest.importorskip("torchrl.objectives")
    from torchrl import modules

    torch.manual_seed(0)
    net, mixer, inputs = MLP(3, 4, [8]), None, [("agents", "chosen_action_value")]
    theirs, trained = modules.VDNMixer(3, "cpu"), list(net.parameters())
    if mixes:
        mixer = random_mixer(5, 3, width=6, hyper_sizes=(), layer_norm=False)
        theirs = modules.QMixer((5,), 6, 3, "cpu")
        theirs.hyper_w_1, theirs.hyper_b_1 = mixer.first_weight, mixer.first_bias
        theirs.hyper_w_final, theirs.V = mixer.second_weight, mixer.state_value
        inputs, trained = [*inputs, "state"], [*trained, *mixer.parameters()]
    batch = transitions(32, groups={"agents": (3, 4)})
    ours = QMixLoss(actor("agents", net, 3, 4), mixer, gamma=0.9)(batch)["loss"]

    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    local = modules.SafeSequential(
        TensorDictModule(net, [("agents", "observation")], [keys[1]]),
        modules.QValueModule("categorical", action_value_key=keys[1], out_keys=keys),
    )
    mixing = TensorDictModule(theirs, inputs, ["chosen_action_value"])
    loss = peer.QMixerLoss(local, mixing, action_space="categorical")
    loss.make_value_estimator(gamma=0.9)
    peer.SoftUpdate(loss, tau=0.1)
    expected = loss(batch)["loss"]
    assert_close(ours, expected)
    assert_close(torch.autograd.grad(ours, trained), torch.autograd.grad(expected, trained))


# What test_battery.py asks of the losses whose rows are agents.


@pytest.mark.parametrize("mixes", [False, True])
def test_the_public_check_passes(mixes):
    check_loss(team(mixes), transitions(12), updates=2, compile=mixes)


def test_the_mean_is_over_the_steps_that_are_not_padding():
    loss, batch = team(), transitions(12)
    expected, gradients = results(loss, batch[:5])
    batch["next", "reward"][5:] = torch.nan
    expected["td_error"] = torch.cat([expected["td_error"], torch.zeros(7)])
    assert_close(results(loss, batch.set("mask", torch.arange(12) < 5)), (expected, gradients))
    assert all(gradient.any() for gradient in gradients)


def test_a_time_dimension_and_renamed_keys_change_nothing():
    loss, batch = team(), transitions(12)
    expected = results(loss, batch)
    batch = batch.reshape(3, 4).refine_names(None, "time")
    for name in "reward", "terminated":
        batch.rename_key_(("next", name), ("next", f"team_{name}"))
    out, gradients = results(
        loss.set_keys(reward="team_reward", terminated="team_terminated"), batch
    )
    assert_close(({**out, "td_error": out["td_error"].flatten()}, gradients), expected)


def test_a_terminal_state_is_never_used_and_a_nan_reward_is_reported():
    loss, batch = team(), transitions(32)
    expected, ended = results(loss, batch), batch["next", "terminated"][:, 0]
    batch["next", "state"][ended] = batch["next", "tank", "observation"][ended] = torch.nan
    assert_close(results(loss, batch), expected)
    batch["next", "reward"][3] = torch.nan
    learner = Learner(loss, torch.optim.Adam(loss.parameters()), target_updater=SoftUpdate(loss))
    with pytest.raises(FloatingPointError, match="loss"):
        learner.step(batch)


def test_other_precisions_and_devices():
    loss, batch = team(), transitions(64)
    exact = loss(batch)["loss"]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(loss(batch)["loss"], exact, rtol=0.05, atol=0)
    assert_close(loss.double()(batch)["loss"], exact.double(), rtol=1e-5, atol=0)
    assert all(each.is_meta for each in results(loss.to("meta"), batch.to("meta"))[1])


@pytest.mark.slow
def test_it_compiles_whole():
    loss, batch = team(), transitions(12)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, batch), results(loss, batch))


def test_mistakes_are_named():
    loss, batch = team(), transitions(4)
    with pytest.raises(KeyError, match=r"state.* is missing.*state_keys"):
        loss(batch.exclude("state"))
    with pytest.raises(ValueError, match=r"reward.* has shape \(4, 2, 1\)"):
        loss(batch.clone().set(("next", "reward"), torch.zeros(4, 2, 1)))
    scouts = loss.value_networks[0]
    with pytest.raises(ValueError, match="values of 3 agents"):
        QMixLoss(scouts, loss.mixer)(batch)
    with pytest.raises(ValueError, match="one network for each group"):
        QMixLoss([scouts, scouts])
