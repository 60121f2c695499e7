"""`rlkit eval DIR [flags]`."""

from pathlib import Path
from typing import Any, Literal

import torch

from rlkit.cli.flags import Keywords, given, parse
from rlkit.data import load_dataset
from rlkit.envs import DescribedEnv, TransformedEnv
from rlkit.envs.make import Backend
from rlkit.recipes import Transitions
from rlkit.recipes.common.registry import policy_of, trained_specs
from rlkit.specs import Bounded, Composite, Unbounded
from rlkit.training import RunConfig, SavedRun
from rlkit.training.estimation.estimate import estimate_return, report
from rlkit.training.runs.scores import acting_note, cut_note, means, play


def run(arguments: list[str]) -> None:
    """Parse the flags and evaluate."""
    parse(_eval, arguments, "rlkit eval")


def _eval(
    folder: Path,
    /,
    dataset: str | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    act_by: Literal[None, "mode", "sampling"] = None,
    env: str | None = None,
    env_kwargs: Keywords = None,
    wrappers: tuple[str, ...] | None = None,
    backend: Backend | None = None,
    device: str = "cpu",
    video: bool = False,
    recipe: str | None = None,
    gamma: float | None = None,
    episode_end: Literal[None, "terminated", "truncated"] = None,
    action_scale: Literal[None, "env", "unit"] = None,
    clip_actions: bool | None = None,
    estimate_updates: int | None = None,
) -> None:
    """Score the policy of a run in its env, or on a dataset. The last line ends in the return.

    Args:
        folder: A folder that `rlkit train` filled.
        dataset: Estimate the return from this dataset, with no env. A run that has no env is
            judged on its own dataset by default.
        episodes: By default, as many as the run's own evaluation played.
        seed: By default, that of the run's own evaluation.
        act_by: Take the most likely actions, or sample. By default, as the run chose.
        env: The run's env, named again if the folder may not name it by itself, or another.
        env_kwargs: Keywords for that env, on top of the run's. Another env gets only these.
        wrappers: Its wrappers, named again or others.
        backend: By default, the simulator that the run trained on.
        device: Where the policy runs.
        video: Also record one episode, as a new GIF in the folder.
        recipe: The file or module of your own recipe, if it is not where the run has it.
        gamma: The discount of an estimate. By default, the run's.
        episode_end: Why the episodes of the dataset end, if its flags do not say.
        action_scale: Whether its actions are in the env's units, or -1 and 1 stand for the bounds.
        clip_actions: Clip those that lie outside the env's bounds, instead of refusing them.
        estimate_updates: The updates of each critic of an estimate. By default, by the horizon.
    """
    saved = SavedRun(folder)
    # The same env may be named again with its module, or at another place.
    same = env is None or env.split(":")[-1] == saved.settings.get("env", "").split(":")[-1]
    if kept := saved.settings.get("env_kwargs"):
        env_kwargs = (kept if same else {}) | (env_kwargs or {})
    changes = given(env=env, env_kwargs=env_kwargs, wrappers=wrappers, backend=backend)
    policy, config = policy_of(saved, recipe, device=device, **changes, **given(act_by=act_by))
    seed = config.eval_seed if seed is None else seed
    torch.set_num_threads(config.threads)
    options = given(
        gamma=gamma,
        episode_end=episode_end,
        action_scale=action_scale,
        clip_actions=clip_actions,
        estimate_updates=estimate_updates,
    )
    if dataset is not None or not config.env:
        if video or episodes is not None:
            raise ValueError("--video and --episodes need an env, and an estimate plays in none.")
        estimate = _estimate(saved, policy, config, dataset, seed, options)
        print(acting_note(policy.act_by), report(estimate), sep="\n")
        return
    if options:
        raise ValueError(f"--{min(options).replace('_', '-')} is for an estimate. Add --dataset.")
    episodes = config.eval_episodes if episodes is None else episodes
    if video:
        from rlkit.training.runs.video import record

        print(f"Recorded {record(config, policy, seed, folder)}")
    result = play(config, policy, episodes, seed, saved.longest_episode())
    returns, found = result["return"], means(result)
    print(acting_note(policy.act_by))
    if same and saved.env_was_edited(config):
        print("The env's code has changed since the run trained on it.")
    if found["eval_cut"]:
        print(cut_note(int(found["eval_cut"]), episodes))
    for name, value in found.items():
        if name.startswith("eval_info_"):
            print(f"Mean {name.removeprefix('eval_')}: {value:.4g}")
    if "eval_success" in found:
        print(f"Successes in {episodes} episodes: {found['eval_success']:.0%}")
    if "cost" in result:
        print(f"Mean cost of {episodes} episodes: {result['cost'].mean():.2f}")
    print(
        f"{saved.recipe} on {config.env}, {episodes} episodes: standard deviation "
        f"{returns.std(correction=0):.2f}, from {returns.min():.2f} to {returns.max():.2f}. "
        "Mean return:"
    )
    print(f"{returns.mean():.2f}")


def _estimate(
    saved: SavedRun,
    policy: Any,
    config: RunConfig,
    dataset: str | None,
    seed: int,
    options: dict[str, Any],
) -> dict[str, Any]:
    """`estimate_return`, on a dataset that is first held against the policy's specs."""
    settings, specs = vars(config), trained_specs(saved, config)
    if dataset is None or dataset == settings.get("dataset"):
        options = settings | options  # The run knows how its own dataset is read.
    if not (path := dataset or settings.get("dataset")):
        raise ValueError(f"The run in {saved.folder} has no env. Name a dataset with --dataset.")
    if list(specs.flat.actions) != [("action",)]:
        raise ValueError(f"An estimate needs one agent with one action, not {specs.action}.")
    scale = options.get("action_scale")
    action, clip = specs.action["action"], options.get("clip_actions", False)
    if isinstance(action, Bounded) and not (config.env or clip or scale == "unit"):
        # The bounds are only the extremes of another log.
        specs = specs.replace(action=Composite(action=Unbounded(action.shape, action.dtype)))
    data = Transitions(
        load_dataset(path, episode_end=options.get("episode_end")),
        TransformedEnv(DescribedEnv(specs)),
        config.env,
        clip,
        action_scale=scale,
    )
    return estimate_return(
        policy,
        data.in_env_terms(),
        gamma=options.get("gamma", settings.get("gamma", 0.99)),
        updates=options.get("estimate_updates"),
        seed=seed,
        compile=config.compile,
    )
