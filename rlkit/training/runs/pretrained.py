"""The run that `init_from` names, and the settings that its networks depend on."""

from dataclasses import fields
from typing import Any

from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.saved import SavedRun, as_json, settings_for

# What shapes a policy, each with the value of a recipe that lacks the setting. `...` is for none.
_POLICY: dict[str, Any] = {
    "hidden_sizes": ..., "channels": ..., "activation": "relu", "standardize_images": False,
    "observe": [], "frame_stack": 1, "rescale": False, "normalize_observations": False,
    "recurrent": None, "dueling": False, "distribution": None, "num_atoms": ...,
    "num_quantiles": ..., "squash_mean": ..., "network": "mlp", "noisy": False,
    "memory_size": ..., "remember_actions": ...,
}  # fmt: skip
_CRITICS = ("normalize_rewards", "layer_norm", "critic_sizes", "num_critics", "central_critic")
NETWORK_SETTINGS = (*_POLICY, *_CRITICS)


def open_source(config: RunConfig) -> SavedRun:
    """The run to start from, which must have saved."""
    try:
        source = SavedRun(str(config.init_from))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"--init-from {error} Name the --out of a run.") from None
    if not source.state:
        raise FileNotFoundError(f"--init-from {source.folder} has no checkpoint yet.")
    return source


def network_settings(source: SavedRun, config: RunConfig) -> dict[str, Any]:
    """The settings, as JSON, with which `config` describes the networks of `source`."""
    found = _POLICY | as_json(settings_for(source, type(config)))
    if "squash_mean" not in source.settings:  # Only on-policy actors do without a tanh.
        found["squash_mean"] = "log_std_init" not in source.settings
    names = NETWORK_SETTINGS if source.algorithm == config.algorithm else _POLICY
    own = {each.name for each in fields(config)}
    return {name: found[name] for name in names if name in own and found.get(name, ...) is not ...}
