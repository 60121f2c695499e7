"""Networks under `torch.compile`, DistributedDataParallel, weight norm or spectral norm."""

from itertools import product

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations

from rlkit.collectors import Collector
from rlkit.envs import make_env
from rlkit.modules import Actor
from rlkit.training import Learner, load, save


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def plain(net):
    return net


def compiled(net):
    return torch.compile(net, backend="eager")


def nested(net):
    net[0] = compiled(net[0])
    return compiled(DistributedDataParallel(net))


def first_layer(change):
    def wrap(net):
        change(net[0])
        return net

    return wrap


class Loss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.inner = nn.ModuleDict({"module": net})

    def forward(self, td):
        return TensorDict(loss=self.inner["module"](td["x"]).square().mean())


def as_learner(net):
    return Learner(loss := Loss(net), torch.optim.Adam(loss.parameters()))


def as_collector(net):
    env = make_env("Pendulum-v1", 2, "native", seed=0)
    return Collector(env, Actor(net, env.action_spec), frames_per_batch=2)


def network():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    net(torch.randn(4, 3))
    return net


def assert_round_trip(holder, saved_as, loaded_as, folder):
    first, second = network(), network()
    save(folder, part=holder(saved_as(first)))
    load(folder, part=holder(loaded_as(second)))
    x = torch.randn(5, 3)
    with torch.compiler.set_stance("force_eager"):
        assert second.eval()(x).equal(first.eval()(x))
    assert second[1].num_batches_tracked == first[1].num_batches_tracked


@pytest.mark.parametrize(
    ("holder", "wrap"),
    [
        *product([plain, Loss, as_collector], [compiled, DistributedDataParallel, nested]),
        (as_learner, compiled),  # A learner refuses DistributedDataParallel.
    ],
)
def test_a_wrapper_may_be_on_either_side(holder, wrap, tmp_path):
    for sides in [(wrap, plain), (plain, wrap), (wrap, compiled)]:
        assert_round_trip(holder, *sides, tmp_path)


@pytest.mark.parametrize("holder", [plain, Loss, as_learner, as_collector])
@pytest.mark.parametrize(
    "norm", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm]
)
def test_a_normalised_layer_loads_inside_any_wrapper(holder, norm, tmp_path):
    normed = first_layer(norm)
    assert_round_trip(holder, normed, normed, tmp_path)
    assert_round_trip(holder, lambda net: compiled(normed(net)), normed, tmp_path)


def test_keys_that_only_a_wrapper_would_set_apart_keep_their_weights(tmp_path):
    def make():
        net = nn.Linear(2, 2)
        net.module = nn.Linear(2, 2)
        return net

    first, second = make(), make()
    save(tmp_path, net=compiled(first))
    load(tmp_path, net=second)
    assert second.weight.equal(first.weight)
    assert second.module.weight.equal(first.module.weight)


def test_other_parameters_are_still_refused(tmp_path):
    save(tmp_path, net=compiled(first_layer(parametrizations.spectral_norm)(network())))
    with pytest.raises(ValueError, match=r"'net' does not fit.*parametrizations"):
        load(tmp_path, net=network())
