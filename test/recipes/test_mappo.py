import pytest
import torch

from rlkit.collectors import evaluate
from rlkit.envs import NavigationEnv, VmasEnv
from rlkit.recipes import load_policy, mappo

TINY = {"frames": 40, "num_envs": 2, "steps": 10, "epochs": 1, "minibatch_size": 10}


@pytest.mark.parametrize(
    ("env", "changes"),
    [
        ("Navigation-v0", {"compile": True}),
        ("Navigation-v0", {"compile": False, "central_critic": False}),
        ("mpe2/simple_tag_v4", {"compile": False}),
        ("vmas/simple_speaker_listener", {"compile": False, "max_episode_steps": 5}),
    ],
)
def test_every_group_is_trained_and_reloads(env, changes, tmp_path):
    config = mappo.defaults(env, **TINY, **changes, out=str(tmp_path), eval_episodes=2)
    summary = mappo.train(config)
    assert (summary["updates"], summary["compiled"]) == (4, config.compile)
    policy, _ = load_policy(tmp_path)
    again = evaluate(config.make_env(2), policy, 2, seed=config.eval_seed)["return"].mean()
    assert again == summary["eval_return"]
    torch.manual_seed(config.seed)
    for trained, untrained in zip(policy.policy, mappo.make_collector(config).policy, strict=True):
        assert not next(trained.parameters()).equal(next(untrained.parameters()))


@pytest.mark.parametrize(
    ("env", "message"), [("CartPole-v1", "Use ppo"), ("mpe2/spread", "mpe2/simple_spread_v4")]
)
def test_unfit_envs_are_explained(env, message):
    with pytest.raises(ValueError, match=message):
        mappo.make_collector(mappo.defaults(env))


def nearest_landmark(td):
    """Each agent pushes along the axis on which it is furthest from stopping at a landmark."""
    observation = td["agent", "observation"]
    landmarks = observation[..., 4:10].unflatten(-1, (3, 2))
    index = landmarks.norm(dim=-1, keepdim=True).argmin(-2, keepdim=True)
    push = landmarks.take_along_dim(index, -2).squeeze(-2) - 0.4 * observation[..., :2]
    choices = torch.tensor([[0.0, 0.0], [-1, 0], [1, 0], [0, -1], [0, 1]])
    scores = push @ choices.T + torch.tensor([0.08, 0, 0, 0, 0])
    return td.set(("agent", "action"), scores.argmax(-1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "scripted", "share"),
    [
        ("Navigation-v0", NavigationEnv.scripted_policy, 0.8),
        ("mpe2/simple_spread_v4", nearest_landmark, 0.5),
    ],
)
def test_it_closes_the_gap_between_random_and_scripted(env, scripted, share, tmp_path):
    config = mappo.defaults(env, out=str(tmp_path), progress=False)
    low, high = (
        evaluate(config.make_env(20), policy, 100, seed=config.eval_seed)["return"].mean().item()
        for policy in (None, scripted)
    )
    learned = mappo.train(config)["eval_return"]
    print(f"{env}: random {low:.2f}, scripted {high:.2f}, MAPPO {learned:.2f}")
    assert high - low > 0.2 * abs(low)
    assert (learned - low) / (high - low) >= share


def lyapunov_controller(td):
    """The heuristic of VMAS's navigation, whose own code needs cvxpylayers.

    It takes the least force u and slack s, by |u|² + 100 s², with which a Lyapunov function of the
    distance and the velocity decays at the rate 0.2. Bisection finds that constraint's multiplier.
    """
    velocity, offset = td["agent", "observation"][..., 2:6].double().chunk(2, -1)
    value = offset**2 + 0.5 * offset * velocity + velocity**2
    excess = ((2 * offset + velocity) * velocity + 0.2 * value).sum(-1, keepdim=True)
    slope = 0.5 * offset + 2 * velocity
    low, high = torch.zeros_like(excess), 200 * excess.clamp_min(0)
    for _ in range(40):
        middle = (low + high) / 2
        force = (-middle * slope / 2).clamp(-1, 1)
        short = excess + (slope * force).sum(-1, keepdim=True) > middle / 200
        low, high = middle.where(short, low), high.where(short, middle)
    return td.set(("agent", "action"), force.float())


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_it_beats_the_heuristic_of_vmas_navigation(seed, tmp_path):
    """The heuristic ignores other agents and so does worse than chance. It is let off the fines."""
    config = mappo.defaults("vmas/navigation", seed=seed, out=str(tmp_path), progress=False)
    low, fined, high = (
        evaluate(VmasEnv("navigation", 100, agent_collision_penalty=fine), policy, 100, seed=seed)
        .get("return")
        .mean()
        .item()
        for policy, fine in ((None, -1), (lyapunov_controller, -1), (lyapunov_controller, 0))
    )
    learned = mappo.train(config)["eval_return"]
    print(f"random {low:.2f}, heuristic {fined:.2f}, without fines {high:.2f}, MAPPO {learned:.2f}")
    assert high > low + 2
    assert (learned - low) / (high - low) >= 1.5
