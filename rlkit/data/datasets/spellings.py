"""Which entry of a file or an episode plays which role."""

import re
from collections.abc import Iterable, Mapping

from rlkit._keys import suggest

# For each role, tiers of names. A later tier counts only if no name of an earlier one is there.
_SPELLINGS = {
    "observation": ["observations observation obs", "states state"],
    "next_observation": [
        "next_observations next_observation next_obs next/observation observations_next obs_next "
        "new_obs obs2",
        "next_states next_state",
    ],
    "action": ["actions action acts act"],
    "reward": ["next/reward", "rewards reward rews rew"],
    "cost": ["next/cost", "costs cost"],
    "terminated": [
        "next/terminated",
        "terminals terminal terminations termination terminated terminateds",
    ],
    "truncated": [
        "next/truncated",
        "timeouts timeout truncations truncation truncated truncateds",
    ],
    "done": ["next/done", "dones done episode_terminals"],
    "is_init": ["is_init episode_starts"],
    "episode": ["episode episode_ids episode_id traj_ids", "collector/traj_ids"],
    "source": ["source"],
}
ROLES = tuple(_SPELLINGS)
_REQUIRED = ("observation", "action", "reward")
_LIKE_TERMINALS = re.compile(r"(.*[_/])?(term|done).*|masks?|discounts?", re.IGNORECASE)


def like_terminals(names: Iterable[str]) -> list[str]:
    """The names that may stand for terminations, though not plainly enough to be read as such."""
    return [name for name in names if _LIKE_TERMINALS.fullmatch(name)]


def under(name: str, names: Iterable[str]) -> list[str]:
    """The entry `name`, or the entries of the group `name`."""
    return [each for each in names if each == name or each.startswith(f"{name}/")]


def find_roles(names: list[str], keys: Mapping[str, str], where: str) -> dict[str, list[str]]:
    """For each role that is filled, the entries or groups that are spelled like it.

    `names` are paths joined by "/". `keys` overrules the spellings, and may add roles.
    """
    parts = [name.split("/") for name in names]
    present = list(dict.fromkeys("/".join(each[:depth]) for each in parts for depth in (1, 2)))
    tops = ", ".join(dict.fromkeys(each[0] for each in parts)) or "nothing"
    for role, name in keys.items():
        if not under(name, names):
            raise KeyError(
                f"{where} has no {name!r}, which keys names for {role!r}."
                f"{suggest(name, present)} It holds {tops}."
            )
    roles = {}
    free = [name for name in present if name not in keys.values()]
    for role, tiers in _SPELLINGS.items():
        hits = ([name for name in free if name.lower() in tier.split()] for tier in tiers)
        if found := next(filter(None, hits), None):
            roles[role] = found
    roles |= {role: [name] for role, name in keys.items()}
    # Beside observations, states are a simulator's, and so are next states.
    spelled = [roles.get(role, [""])[0].lower() for role in ("observation", "next_observation")]
    if "state" in spelled[1] and "state" not in spelled[0] and "next_observation" not in keys:
        del roles["next_observation"]
    for role in _REQUIRED:
        if role not in roles:
            raise KeyError(
                f"{where} has no {role}s. It holds {tops}. Name the entry, as in "
                f"keys={{{role!r}: 'NAME'}}. A group for each episode goes to from_episodes."
            )
    return roles
