import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rlkit.modules import (
    MLP,
    ConvNet,
    DuelingHead,
    EnsembleMLP,
    GRUModule,
    LSTMModule,
    QValueActor,
    StochasticActor,
)
from rlkit.specs import Bounded, Categorical, OneHot


def test_conv_net_scales_bytes_and_takes_any_batch():
    net = ConvNet(
        (2, 12, 9), 5, [7], channels=[4], kernel_sizes=[3], strides=[2], orthogonal_gain=1
    )
    images = torch.randint(256, (3, 2, 2, 12, 9), dtype=torch.uint8)
    weight, bias = net.convolutions.parameters()
    expected = net.head(torch.conv2d(images[1] / 255, weight, bias, 2).relu().flatten(1))
    assert_close(net(images)[1], expected)
    assert_close(net(images[1, 0] / 255), expected[0])
    assert_close(weight.flatten(1) @ weight.flatten(1).T, 2 * torch.eye(4))


def test_a_standardized_image_equals_its_layer_norm():
    net, images = ConvNet((2, 36, 36), 3, [], standardize=True), torch.rand(4, 2, 36, 36) * 3 + 5
    found, net.standardize = net(images), False
    assert_close(found, net(nn.functional.layer_norm(images, images.shape[1:])))


@pytest.mark.parametrize("atoms", [1, 4])
def test_dueling_values_average_to_the_state_value(atoms):
    head, x = DuelingHead(3, 5, [8], num_atoms=atoms), torch.randn(6, 3)
    q, advantage = head(x).view(6, 5, atoms), head.advantage(x).view(6, 5, atoms)
    assert_close(q.mean(1), head.value(x))
    assert_close(q.diff(dim=1), advantage.diff(dim=1))


def test_ensemble_members_are_separate_mlps():
    net, x = EnsembleMLP(3, 2, [4], num_members=5), torch.randn(6, 7, 3)
    (w1, w2), (b1, b2) = net.weights, net.biases
    for i in range(5):
        assert_close(net(x)[..., i, :], (x @ w1[i] + b1[i]).relu() @ w2[i] + b2[i])
    assert len(net(x[0, 0])[:, 0].unique()) == 5


def test_q_value_actor_takes_the_best_legal_action():
    td = TensorDict(observation=[[1.0, 5.0, 2.0], [3.0, 0.0, 9.0]], batch_size=[2])
    assert QValueActor(nn.Identity(), Categorical(3))(td)["action"].tolist() == [1, 2]
    td["action_mask"] = [[True, False, True], [True, True, False]]
    QValueActor(nn.Identity(), OneHot(3))(td)
    assert td["action"].tolist() == [[False, False, True], [True, False, False]]
    assert td["chosen_action_value"].tolist() == [[2], [3]]
    assert_close(td["action_value"], td["observation"])


def test_distributional_actors_choose_by_expected_value():
    probs = torch.tensor([[0.6, 0.0, 0.4], [0.05, 0.95, 0.0]])
    actor = QValueActor(nn.Identity(), Categorical(2), support=torch.tensor([0.0, 1.0, 2.0]))
    td = actor(TensorDict(observation=probs.log()))
    assert_close(td["action_value"], torch.tensor([0.8, 0.95]))
    assert td["action"] == 1
    actor = QValueActor(nn.Identity(), Categorical(2), num_quantiles=2)
    td = actor(TensorDict(observation=[3.0, 3.0, 0.0, 4.0]))
    assert (td["action_value"].tolist(), td["action"]) == ([3, 2], 0)


recurrent = pytest.mark.parametrize("kind", [LSTMModule, GRUModule])


def sequences(*agents):
    is_init = torch.zeros(2, 5, 1, dtype=torch.bool)
    is_init[0, 3] = True
    group = TensorDict(x=torch.randn(2, 5, *agents, 3), batch_size=[2, 5, *agents])
    return TensorDict(group=group, is_init=is_init, batch_size=[2, 5], names=[None, "time"])


@recurrent
@pytest.mark.parametrize("agents", [(), (2,)])
def test_a_sequence_equals_a_loop_of_steps_and_resumes_from_stored_state(kind, agents):
    module = kind(3, 4, num_layers=2, in_key=("group", "x"), out_key=("group", "y"))
    batch, steps, carried = sequences(*agents), [], {}
    for t in range(5):
        steps.append(module(batch[:, t].update(carried)))
        carried = steps[-1]["next"]
    whole = module(batch.clone())
    for key in module.out_keys:
        assert_close(whole[key], torch.stack([step[key] for step in steps], 1))
    tail = torch.stack([step.exclude("next") for step in steps[2:]], 1).refine_names(None, "time")
    assert_close(module(tail)["group", "y"], whole["group", "y"][:, 2:])


@recurrent
def test_recurrent_maths_and_gradients_match_torch(kind):
    module, batch = kind(3, 4, num_layers=2, in_key=("group", "x")), sequences()
    theirs = (nn.LSTM if kind is LSTMModule else nn.GRU)(3, 4, 2)
    for mine, their in zip(module.parameters(), theirs.parameters(), strict=True):
        mine.data.copy_(their)
    x, out = batch["group", "x"], module(batch)["features"]
    expected = torch.stack([torch.cat([theirs(x[0, :3])[0], theirs(x[0, 3:])[0]]), theirs(x[1])[0]])
    assert_close(out, expected)
    assert_close(
        torch.autograd.grad(out.sum(), list(module.parameters())),
        torch.autograd.grad(expected.sum(), list(theirs.parameters())),
    )


@recurrent
def test_a_stored_state_may_have_another_precision(kind):
    module, td = kind(3, 4), TensorDict(observation=torch.randn(2, 3), batch_size=[2])
    td = td.update(module(td.clone())["next"].detach())
    expected = module(td.clone())["features"]
    assert_close(module.double()(td)["features"].float(), expected)


def lstm(td):
    return LSTMModule(3, 4, in_key=("group", "x"))(td)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ConvNet((84, 84, 4), 2), ValueError, "channels first"),
        (lambda: ConvNet((84, 84), 2), ValueError, "in_shape"),
        (lambda: ConvNet((1, 36, 36), 2)(torch.zeros(36, 36, 1)), ValueError, r"\(1, 36, 36\)"),
        (lambda: EnsembleMLP(3, 1, num_members=0), ValueError, "num_members"),
        (lambda: QValueActor(nn.Identity(), Bounded(0, 1, (1,))), TypeError, "Categorical"),
        (lambda: QValueActor(nn.Identity(), OneHot(2), support=[0, 1, 3]), ValueError, "evenly"),
        (lambda: QValueActor(nn.Identity(), OneHot(2), num_quantiles=0), ValueError, "positive"),
        (
            lambda: QValueActor(nn.Identity(), OneHot(2))(TensorDict(observation=[0.0])),
            ValueError,
            "per action",
        ),
        (lambda: GRUModule(3, 0), ValueError, "at least 1"),
        (lambda: lstm(sequences().exclude("is_init")), KeyError, "is_init"),
        (
            lambda: lstm(sequences().set("recurrent_state_h", torch.zeros(2, 5, 4))),
            ValueError,
            "state_key",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "build",
    [
        lambda: MLP(3, 2, [4], layer_norm=True, orthogonal_gain=0.01),
        lambda: ConvNet((1, 36, 36), 2, [4], channels=[2, 2, 2], orthogonal_gain=1.0),
        lambda: EnsembleMLP(3, 1, [4], num_members=2),
        lambda: DuelingHead(3, 2),
        lambda: LSTMModule(3, 4, num_layers=2),
        lambda: StochasticActor(MLP(3, 1), Bounded(-1.0, 1.0, (1,)), log_std_init=-0.5),
    ],
)
def test_the_usual_loop_repeats_the_initialisation(build):
    torch.manual_seed(1)
    fresh, used = build(), build()
    for parameter in used.parameters():
        parameter.data.add_(1)
    torch.manual_seed(1)
    for layer in used.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    assert_close(used.state_dict(), fresh.state_dict(), rtol=0, atol=0)
