"""Returns and advantages.

All tensors have one shape, `[*batch, time, ..., 1]`. `terminated` stops the bootstrap; it or
`done` stops the trace. `gamma` is a number, a 0-d tensor or a tensor with one entry per step.
"""

import torch
from torch import Tensor

from rlkit.returns.scan import Number, continues, reverse_scan


def gae(
    *,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: Number,
    lmbda: Number,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al., 2016): `(advantage, value_target)`.

    >>> zeros, no = torch.zeros(3, 1), torch.zeros(3, 1, dtype=torch.bool)
    >>> advantage, _ = gae(reward=zeros + 1, value=zeros, next_value=zeros, done=no,
    ...                    terminated=no, gamma=1.0, lmbda=0.5)
    >>> advantage.flatten()
    tensor([1.7500, 1.5000, 1.0000])
    """
    _check(reward, gamma, value=value, next_value=next_value, done=done, terminated=terminated)
    _check_fraction("lmbda", lmbda)
    dim = _time(reward, time_dim)
    advantage = reverse_scan(
        reward - value, next_value, done, terminated, gamma=gamma, trace=lmbda, keep=1.0, dim=dim
    )
    return advantage, advantage + value


def td0_return(
    *,
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    gamma: Number,
    done: Tensor | None = None,
    time_dim: int = -2,
) -> Tensor:
    """The one-step return. `done` and `time_dim` have no effect: they let it stand in for others.

    >>> td0_return(reward=torch.ones(2, 1), next_value=torch.full((2, 1), 4.0),
    ...            terminated=torch.tensor([[False], [True]]), gamma=0.5).flatten()
    tensor([3., 1.])
    """
    _check(reward, gamma, next_value=next_value, terminated=terminated)
    return reward + gamma * next_value.masked_fill(terminated, 0.0)


def td1_return(
    *,
    reward: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: Number,
    time_dim: int = -2,
) -> Tensor:
    """The discounted reward-to-go, bootstrapped at truncations and at the last step."""
    return td_lambda_return(
        reward=reward,
        next_value=next_value,
        done=done,
        terminated=terminated,
        gamma=gamma,
        lmbda=1.0,
        time_dim=time_dim,
    )


def td_lambda_return(
    *,
    reward: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: Number,
    lmbda: Number,
    time_dim: int = -2,
) -> Tensor:
    """The λ-return: `G[t] = r[t] + γ ((1 - λ) next_value[t] + λ G[t + 1])`."""
    _check(reward, gamma, next_value=next_value, done=done, terminated=terminated)
    _check_fraction("lmbda", lmbda)
    dim = _time(reward, time_dim)
    return reverse_scan(
        reward, next_value, done, terminated, gamma=gamma, trace=lmbda, keep=1 - lmbda, dim=dim
    )


def vtrace(
    *,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    log_pi: Tensor,
    log_mu: Tensor,
    gamma: Number,
    rho_thresh: Number = 1.0,
    c_thresh: Number = 1.0,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al., 2018): `(advantage, value_target)`.

    `log_pi` and `log_mu` are the log-probabilities of the actions under the learner's policy and
    under the one that acted, shaped like `reward`. No gradient flows to them. The advantage
    already includes the clipped ratio.
    """
    _check(reward, gamma, value=value, next_value=next_value, log_pi=log_pi, log_mu=log_mu)
    _check(reward, gamma, done=done, terminated=terminated)
    dim = _time(reward, time_dim)
    ratio = (log_pi - log_mu).detach().exp()
    rho, c = ratio.clamp_max(rho_thresh), ratio.clamp_max(c_thresh)
    next_value = next_value.masked_fill(terminated, 0.0)
    gain, bootstrap = rho * (reward - value), rho * next_value
    target = value + reverse_scan(
        gain, bootstrap, done, terminated, gamma=gamma, trace=c, keep=1.0, dim=dim
    )
    next_target = target.roll(-1, dim).where(continues(done | terminated, dim), next_value)
    return rho * (reward + gamma * next_target - value), target


def _check(reward: Tensor, gamma: Number, **others: Tensor) -> None:
    if reward.shape[-1:] != (1,):
        raise ValueError(
            f"reward has shape {tuple(reward.shape)}, but rewards, flags and values end in a "
            "singleton dimension: pass reward.unsqueeze(-1)."
        )
    if isinstance(gamma, Tensor) and gamma.ndim:
        others["gamma"] = gamma
    else:
        _check_fraction("gamma", gamma)
    for name, tensor in others.items():
        if tensor.shape != reward.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but reward has {tuple(reward.shape)}. "
                "They must be equal: nothing is broadcast, so unsqueeze or expand it."
            )
        if name in ("done", "terminated") and tensor.dtype != torch.bool:
            raise TypeError(f"{name} must be boolean, but is {tensor.dtype}: pass {name}.bool().")


def _check_fraction(name: str, number: Number) -> None:
    if isinstance(number, Tensor):
        if number.ndim:
            raise ValueError(f"{name} must be one number, but has shape {tuple(number.shape)}.")
    elif not 0 <= number <= 1:
        raise ValueError(f"{name} must be between 0 and 1, but got {number}.")


def _time(reward: Tensor, time_dim: int) -> int:
    dim = time_dim + reward.ndim if time_dim < 0 else time_dim
    if not 0 <= dim < reward.ndim - 1:
        raise ValueError(
            f"time_dim={time_dim} does not name a dimension before the final singleton of shape "
            f"{tuple(reward.shape)}. Tensors are [*batch, time, ..., 1]."
        )
    return dim
