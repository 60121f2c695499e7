import pytest
import torch
from torch import nn

from rlkit._moments import MomentSync, RunningMoments
from rlkit.collectors import Collector
from rlkit.envs import TransformedEnv, VecNorm
from rlkit.testing import CountingEnv


def exchange(syncs):
    news = [sync.increment() for sync in syncs]
    for sync in syncs:
        sync.adopt(news)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_copies_end_up_with_the_moments_of_all_samples(offset):
    copies = [nn.ModuleList([RunningMoments((2, 3)), RunningMoments(())]) for _ in range(3)]
    syncs = [MomentSync(copy, copy[0]) for copy in copies]
    addresses, seen = [value.data_ptr() for value in copies[0].buffers()], []
    for counts in [(0, 0, 0), (5, 0, 1), (1000, 7, 0), (0, 0, 0), (1, 1, 1)] * 20:
        for index, (copy, count) in enumerate(zip(copies, counts, strict=True)):
            seen.append(torch.randn(count, 2, 3, dtype=torch.float64) + 3 * index + offset)
            copy[0].update(seen[-1]), copy[1].update(seen[-1])
        exchange(syncs)
    samples = torch.cat(seen)
    for moments, values in zip(copies[0], [samples, samples.flatten()], strict=True):
        assert moments.count == len(values)
        torch.testing.assert_close(moments.mean, values.mean(0), rtol=1e-12, atol=0)
        tolerance = 1e-5 if offset else 1e-12
        torch.testing.assert_close(moments.var, values.var(0, correction=0), rtol=tolerance, atol=0)
    for copy in copies[1:]:
        assert all(map(torch.equal, copy.buffers(), copies[0].buffers()))
    assert addresses == [value.data_ptr() for value in copies[0].buffers()]


def test_a_constant_has_no_variance_and_unused_statistics_stay_as_they_were():
    copies = [nn.ModuleList([RunningMoments(()), RunningMoments(())]) for _ in range(2)]
    syncs = [MomentSync(copy) for copy in copies]
    for _ in range(5):
        for copy in copies:
            copy[0].update(torch.full([3], 0.1, dtype=torch.float64))
        exchange(syncs)
    assert 0 <= copies[0][0].var < 1e-30
    assert [value.item() for value in copies[0][1].buffers()] == [0, 0, 1]


def test_loaded_statistics_are_not_news_once_marked():
    fitted, moments = RunningMoments(()), RunningMoments(())
    fitted.update(torch.tensor([0.0, 2.0]))
    sync = MomentSync(moments)
    moments.load_state_dict(fitted.state_dict())
    sync.mark()
    moments.update(torch.tensor([4.0, 6.0]))
    assert sync.increment().tolist() == [2, 5, 1]
    moments.load_state_dict(RunningMoments(()).state_dict())
    with pytest.raises(RuntimeError, match="mark"):
        sync.increment()


def test_without_statistics_there_is_nothing_to_tell():
    sync = MomentSync(nn.Linear(1, 1))
    exchange([sync])
    assert sync.size == len(sync.increment()) == 0


def test_a_compiled_collector_sees_the_merge():
    other = RunningMoments((1,))
    remote = MomentSync(other)
    other.update(torch.full([1000, 1], 50.0))
    batches = []
    for compile in (False, "strict"):
        env = TransformedEnv(CountingEnv(), VecNorm(clip=None))
        sync = MomentSync(env)
        policy = lambda td, env=env: td.set("action", env.action_spec.zero())  # noqa: E731
        collector = iter(Collector(env, policy, frames_per_batch=8, compile=compile))
        next(collector)
        sync.adopt([sync.increment(), remote.increment()])
        batches.append(next(collector)["next", "observation"])
    assert (batches[0] < -5).all()
    torch.testing.assert_close(*batches)
