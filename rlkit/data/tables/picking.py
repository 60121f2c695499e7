"""Which columns of a table play which role."""

from rlkit._keys import suggest
from rlkit.data.continuity import FLAGS
from rlkit.data.tables.options import TableOptions
from rlkit.data.tables.sheets import Sheet, fold, matches

Picked = dict[str, dict[str, int]]
"""For each role, the places of its columns by their names."""

MARKS = (*FLAGS, "is_init")
_SINGLE = ("reward", "cost", *MARKS)
# A pattern leaves out the columns that the roles before it have taken.
ROLES = (*_SINGLE, "episode", "time", "action", "next_observation", "observation")
_CLOCKS = ("t", "time", "step", "timestep", "timestamp", "stamp", "date", "datetime")


def pick(sheet: Sheet, options: TableOptions) -> Picked:
    """The columns of each role. "unused" has those that play none."""
    listed = ", ".join(filter(None, sheet.header))
    if not listed:
        raise ValueError(f"{sheet.where} is empty. It needs a header, and a row for each step.")
    picked: Picked = {}
    taken: set[int] = set()
    for role in ("categories", "amounts", *ROLES):
        found = picked[role] = {}
        for name in options.names(role):
            columns = _find(sheet, name, taken)
            if not columns:
                raise KeyError(
                    f"{sheet.where} has no column {name!r} for the {role}."
                    f"{suggest(name, sheet.header)} It has {listed}."
                )
            found |= {name: place for name, place in columns.items() if place not in found.values()}
        if role in _SINGLE and len(found) > 1:
            raise ValueError(f"{role}= takes one column, but fits {', '.join(found)}.")
        if role in ROLES:
            taken |= {*found.values()}
    for role in ("observation", "action", "reward"):
        if not picked[role]:
            raise ValueError(f"Name the {role} with {role}=. {sheet.where} has {listed}.")
    seen, after = picked["observation"], picked["next_observation"]
    if after and len(after) != len(seen):
        raise ValueError(
            f"next_observation= needs one column for each of {', '.join(seen)}, in that order, "
            f"but has {', '.join(after)}."
        )
    if both := [name for name, place in picked["action"].items() if place in seen.values()]:
        raise ValueError(
            f"{both[0]!r} is both an observation and an action, so a policy would only copy it. "
            "Leave it out of one."
        )
    for role in () if options.reward_row == "next" else ("reward", "cost"):
        if both := [name for name, place in picked[role].items() if place in seen.values()]:
            raise ValueError(
                f"{both[0]!r} is both an observation and the {role}, so a policy would need to "
                "know it before it acts. Leave it out of the observation. If it is known by then, "
                "it belongs to the action in the row before: pass reward_row='next'."
            )
    picked["unused"] = {
        name: at for at, name in enumerate(sheet.header) if name and at not in taken
    }
    return picked


def is_clock(name: str) -> bool:
    """Whether a column is named like a time."""
    return fold(name).replace("_", "") in _CLOCKS


def _find(sheet: Sheet, name: str, taken: set[int]) -> dict[str, int]:
    """The column of this name, or the free ones that fit it as a pattern."""
    header, places = sheet.header, matches(name, sheet.header)
    if places and fold(header[places[0]]) == fold(name):
        names = [name] * len(places)
    else:
        places = [place for place in places if place not in taken]
        names = [header[place] for place in places]
    if twice := [each for each in names if names.count(each) > 1]:
        raise ValueError(f"{sheet.where} has two columns named {twice[0]!r}. Rename one.")
    return dict(zip(names, places, strict=True))


def pick_alike(sheet: Sheet, options: TableOptions, first: Picked) -> Picked:
    """The columns of a further table, under the names and in the order of the first."""
    picked = pick(sheet, options)
    for role in (*ROLES, "unused"):
        found, folded = picked[role], {fold(name): p for name, p in picked[role].items()}
        if role != "unused" and folded.keys() != {*map(fold, first[role])}:
            raise ValueError(
                f"{sheet.where} has {', '.join(found)} for the {role}, but the first table has "
                f"{', '.join(first[role])}. Name the columns that they all have."
            )
        shared = [name for name in first[role] if fold(name) in folded]
        picked[role] = {name: found.get(name, folded[fold(name)]) for name in shared}
    return picked
