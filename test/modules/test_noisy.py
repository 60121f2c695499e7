import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import set_interaction_type
from torch import nn
from torch.testing import assert_close

from rlkit.collectors import Collector
from rlkit.envs import CartPoleEnv
from rlkit.modules import MLP, ConvNet, NoisyLinear, QValueActor, make_noisy
from rlkit.objectives import DQNLoss, HardUpdate
from rlkit.specs import Categorical
from rlkit.testing import check_loss
from rlkit.training import Learner


@pytest.fixture
def layer():
    torch.manual_seed(0)
    layer = NoisyLinear(9, 4)
    nn.init.uniform_(layer.weight_sigma)
    nn.init.uniform_(layer.bias_sigma)
    return layer


def transitions(size=16):
    return CartPoleEnv().rollout(size, break_when_any_done=False).reshape(-1)


def noisy_loss(**options):
    return DQNLoss(QValueActor(make_noisy(MLP(4, 2, [8])), Categorical(2)), **options)


def test_weights_and_biases_are_both_scaled_by_the_fan_in():
    layer = NoisyLinear(100, 400, sigma_init=0.2)
    assert_close(layer.weight_sigma, torch.full((400, 100), 0.02))
    assert_close(layer.bias_sigma, torch.full((400,), 0.02))
    layer.bias_sigma.data.zero_()
    layer.reset_parameters()
    assert_close(layer.bias_sigma, torch.full((400,), 0.02))
    for mean in layer.weight, layer.bias:
        assert 0.09 < mean.abs().max() <= 0.1


def test_it_equals_torchrls_layer_under_the_same_noise(layer, monkeypatch):
    theirs = pytest.importorskip("torchrl.modules").NoisyLinear(9, 4, use_exploration_type=False)
    for name in "weight", "bias":
        getattr(theirs, f"{name}_mu").data = getattr(layer, name).data
        getattr(theirs, f"{name}_sigma").data = getattr(layer, f"{name}_sigma").data
    x, unit = torch.randn(5, 9), torch.randn(13)
    draws = [*unit.split([9, 4]), unit]
    monkeypatch.setattr(torch, "randn", lambda *shape, **where: draws.pop(0))
    theirs.reset_noise()
    ours, expected = layer(x), theirs(x)
    assert_close(ours, expected)
    assert_close(
        torch.autograd.grad(ours.square().sum(), [layer.weight_sigma, layer.bias_sigma]),
        torch.autograd.grad(expected.square().sum(), [theirs.weight_sigma, theirs.bias_sigma]),
    )


def test_each_row_explores_with_factorised_noise_of_its_own(layer):
    x = torch.randn(3, 2, 9)
    torch.manual_seed(1)
    with set_interaction_type("random"):
        got = layer(x)
    torch.manual_seed(1)
    unit = torch.randn(3, 2, 13)
    inward, outward = (unit.sign() * unit.abs().sqrt()).split([9, 4], -1)
    weights = layer.weight + layer.weight_sigma * outward[..., None] * inward[..., None, :]
    expected = (weights @ x[..., None])[..., 0] + layer.bias + layer.bias_sigma * outward
    assert_close(got, expected)


def test_evaluation_uses_the_means_alone(layer):
    x = torch.randn(5, 9)
    with set_interaction_type("deterministic"):
        assert_close(layer(x), x @ layer.weight.T + layer.bias)
    assert_close(layer.eval()(x), x @ layer.weight.T + layer.bias)


def test_make_noisy_keeps_the_weights_and_leaves_convolutions():
    net, images = ConvNet((1, 36, 36), 3, [8], channels=(2, 2, 2)).eval(), torch.rand(2, 1, 36, 36)
    before = net(images)
    assert make_noisy(net, sigma_init=0.1)(images).equal(before)
    assert sum(isinstance(each, NoisyLinear) for each in net.modules()) == 2
    with pytest.raises(ValueError, match=r"holds no nn\.Linear"):
        make_noisy(net)
    with pytest.raises(ValueError, match="sigma_init"):
        make_noisy(MLP(2, 2), sigma_init=0.0)


def test_the_network_and_its_target_draw_apart_on_each_update():
    loss, seen = noisy_loss(), []
    batch = transitions()
    batch["next", "observation"] = batch["observation"]
    for network in loss.value_network, loss.target_value_network:
        network.net.register_forward_hook(lambda *call: seen.append(call[-1][0, 0].item()))
    for _ in range(2):
        loss(batch)
    assert len(set(seen)) == 4
    loss.eval()(batch)
    assert seen[4] == seen[5]
    loss.train()(batch)
    assert len(set(seen)) == 7


def test_a_noisy_loss_keeps_the_rules_and_trains_its_noise():
    loss, batch = noisy_loss(double_dqn=True), transitions()
    check_loss(loss, batch, compile=False)
    loss(batch)["loss"].backward()
    assert all(weight.grad.any() for weight in loss.value_network.parameters())


def test_the_engines_loop_of_updates_does_not_freeze_the_noise(native_turns):
    batches = transitions().expand(6, 16).contiguous()

    def train(compile):
        torch.manual_seed(0)
        loss = noisy_loss()
        adam, updater = torch.optim.Adam(loss.parameters(), 0.01, eps=1e-3), HardUpdate(loss)
        outputs = Learner(loss, adam, target_updater=updater, compile=compile).steps(batches)
        return outputs["td_error"], dict(loss.value_network.state_dict())

    assert_close(train("strict"), train(False), atol=1e-4, rtol=1e-3)
    assert max(native_turns) == 5


def test_the_engines_loop_of_steps_draws_for_each_env_and_step(native_turns):
    class Blind(nn.Sequential):
        def forward(self, seen):
            return super().forward(torch.ones_like(seen))

    env = CartPoleEnv(batch_size=4)
    actor = QValueActor(Blind(NoisyLinear(4, 2)), env.action_spec)
    collector = Collector(env, actor, frames_per_batch=32, total_frames=64, compile="strict")
    values = TensorDict.cat(list(collector), 1)["action_value"][..., 0]
    assert len(values.unique()) == 64
    assert max(native_turns) == 8
