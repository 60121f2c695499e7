"""The same episodes as arrays, as a list of episodes and as the transitions that they load to."""

import numpy as np
import torch
from tensordict import TensorDict

# Four episodes: terminated, timed out, terminated after one step, and unfinished.
NOW = [0, 1, 2, 10, 11, 12, 13, 20, 30, 31]
TERMINATED, TRUNCATED, STARTS = [2, 7], [6, 9], [0, 3, 7, 8]


def marks(rows, count=10):
    return np.isin(np.arange(count), rows)


def wide(values):
    return np.float32(values)[:, None] * np.float32([1, -0.5])


def arrays():
    return {
        "observations": wide(NOW),
        "next_observations": wide(np.add(NOW, 1)),
        "actions": np.float32(NOW)[:, None] / 4,
        "rewards": np.float32(NOW) + 100,
        "terminals": marks(TERMINATED),
        "timeouts": marks([6]),
    }


def transitions(now=NOW, after=None, terminated=TERMINATED, truncated=TRUNCATED, starts=STARTS):
    def flags(rows):
        return marks(rows, len(now))[:, None]

    outcome = {
        "observation": wide(np.add(now, 1) if after is None else after),
        "reward": np.float32(now)[:, None] + 100,
        "terminated": flags(terminated),
        "truncated": flags(truncated),
        "done": flags(terminated + truncated),
    }
    root = {"observation": wide(now), "action": np.float32(now)[:, None] / 4}
    root |= {"is_init": flags(starts), "episode": flags(starts).cumsum() - 1, "next": outcome}
    return TensorDict(root, [len(now)])


def assert_same(data, expected):
    assert data.batch_size == expected.batch_size
    torch.testing.assert_close(data.to_dict(), expected.to_dict(), rtol=0, atol=0)


def edit(given, drop=(), **changes):
    return {name: v for name, v in {**given, **changes}.items() if name not in drop}


def respell(given, **names):
    return {names.get(name, name): values for name, values in given.items()}


def episodes():
    for start, stop in zip(STARTS, [*STARTS[1:], 10], strict=True):
        yield {
            "observations": wide([*NOW[start:stop], NOW[stop - 1] + 1]).astype(np.float64),
            "actions": arrays()["actions"][start:stop],
            "rewards": arrays()["rewards"][start:stop].astype(np.float64),
            "terminations": marks(TERMINATED)[start:stop],
            "truncations": marks(TRUNCATED)[start:stop],
        }
