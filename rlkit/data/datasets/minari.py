"""Reading and writing Minari datasets, through Minari. Nothing is ever downloaded."""

import io
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlkit._devices import numpy_dtype
from rlkit._extras import installed, missing, require
from rlkit._keys import show
from rlkit._tensordicts import Groups, Leaves
from rlkit.data.columns import as_array
from rlkit.data.continuity import DONE, TERMINATED, TRUNCATED
from rlkit.data.datasets.ends import LoadOptions
from rlkit.data.datasets.info import DatasetInfo
from rlkit.data.datasets.rows import Chunks
from rlkit.data.datasets.sources import by_name, episode_arrays, unreadable
from rlkit.specs import Composite, from_gymnasium

_ID = re.compile(r"([-\w]{2,}(/[-\w]+)*/)?[-\w]+-v\d+")
_METADATA = "metadata.json"
_DAMAGE = (OSError, LookupError, ValueError, AssertionError, RuntimeError)


def _minari(module: str = "minari") -> Any:
    require("PIL", "Minari", "offline")  # It needs Pillow and does not say so.
    return require(module, "A Minari dataset", "offline")


def find(path: Path) -> Path | None:
    """The `data` folder of the dataset that a path or an id stands for, if it is Minari's."""
    if not path.exists() and _ID.fullmatch(name := path.as_posix()):
        if not installed("minari"):
            why = missing("A Minari id", "minari", "offline")
            raise FileNotFoundError(f"There is no file or folder {name}. {why}")
        path = _minari("minari.storage.datasets_root_dir").get_dataset_path(name)
        if not path.exists():
            raise FileNotFoundError(
                f"There is no file or folder {name}, and no Minari dataset with that id in {path}. "
                f"rlkit downloads nothing: if it is a public one, run `minari download {name}`."
            )
    near = [path.parent] if path.name in ("main_data.hdf5", _METADATA) else [path / "data", path]
    return next((folder for folder in near if (folder / _METADATA).is_file()), None)


def open_dataset(folder: Path) -> Any:
    """The `MinariDataset` in a `data` folder."""
    minari = _minari()
    try:
        metadata = _minari("minari.dataset.minari_storage").MinariStorage.read_raw_metadata(folder)
        for space in ("observation_space", "action_space"):
            if space not in metadata:  # Minari would import and run the env that the file names.
                raise KeyError(space)
        dataset = minari.MinariDataset(folder)
    except (ValueError, LookupError, TypeError, AssertionError) as error:
        raise ValueError(
            f"Minari cannot read {folder / _METADATA}: {type(error).__name__}: {error}"
        ) from error
    if "jpeg_encoding" not in metadata and dataset.storage.FORMAT == "hdf5":
        # Datasets from before that flag hold images of either kind, and Minari assumes JPEG.
        try:
            next(iter(dataset.iterate_episodes()))
        except _minari("PIL").UnidentifiedImageError:
            spaces = dataset.observation_space, dataset.action_space
            return minari.MinariDataset(type(dataset.storage)(folder, *spaces, False))
        except _DAMAGE:
            pass  # It is reported with its episode.
    return dataset


def info(dataset: Any, options: LoadOptions) -> DatasetInfo:
    """A dataset's spaces, and the env that it names for evaluation or else for its recording."""
    seen, env = _spec(dataset.observation_space), {}
    if not isinstance(getattr(dataset.observation_space, "spaces", None), Mapping):
        seen = None if seen is None else Composite({"observation": seen})
    notes = dataset.storage.metadata
    if named := notes.get("eval_env_spec") or notes.get("env_spec"):
        spec = json.loads(named)
        env = {
            "env": spec["id"],
            "env_kwargs": {k: v for k, v in spec["kwargs"].items() if k != "render_mode"},
            "wrappers": [each["entry_point"] for each in spec.get("additional_wrappers", ())],
            "max_episode_steps": spec["max_episode_steps"],
        }
    return DatasetInfo(
        observation_spec=None if "observation" in options.keys else seen,
        action_spec=None if "action" in options.keys else _spec(dataset.action_space),
        env={name: value for name, value in env.items() if value},
    )


def _spec(space: Any) -> Any:
    """The spec of those parts of a space that have a tensor."""
    if (parts := getattr(space, "spaces", None)) is not None:
        pairs = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
        specs = {str(name): _spec(part) for name, part in pairs}
        return Composite({name: spec for name, spec in specs.items() if spec is not None})
    try:
        return from_gymnasium(space, float_dtype=torch.float32)
    except TypeError:
        return None


def _typed(value: Any, space: Any, name: str, where: str, cache: dict[str, Any]) -> Any:
    """A value of a space with time in front, as `GymEnv` would deliver it."""
    if (parts := getattr(space, "spaces", None)) is not None:
        pairs = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
        if isinstance(value, dict) and not isinstance(parts, Mapping):
            value = list(value.values())  # Arrow names a tuple's parts.
        return {str(k): _typed(value[k], part, f"{name}/{k}", where, cache) for k, part in pairs}
    if name not in cache:
        spec = _spec(space)
        cache[name] = None if spec is None else numpy_dtype(spec.dtype)
        if spec is None:
            warnings.warn(
                f"{name!r} is left out: a {type(space).__name__} space has no tensor.", stacklevel=2
            )
    if cache[name] is None:
        return None
    rows, start = np.asarray(value), getattr(space, "start", 0)
    if rows.dtype == object and isinstance(rows[0], bytes):
        image = _minari("PIL.Image").open
        rows = np.stack([np.asarray(image(io.BytesIO(jpeg))) for jpeg in rows])
    if rows[:1].size != np.prod(space.shape):
        raise ValueError(
            f"{where} has {name!r} of shape {rows.shape}, but its space has shape {space.shape}."
        )
    rows = rows.reshape(len(rows), *space.shape)
    with np.errstate(over="ignore"):
        return (rows - start if np.any(start) else rows).astype(cache[name], copy=False)


def _read(dataset: Any, folder: Path) -> Iterator[Any]:
    """Its episodes. Minari's reader of Arrow fails on long ones and on nested infos."""
    if (kind := dataset.storage.FORMAT) == "hdf5":
        yield from dataset.iterate_episodes()
        return
    for number in range(dataset.total_episodes):
        files = _minari("pyarrow.dataset").dataset(
            folder / str(number), format=kind, ignore_prefixes=["_", ".", _METADATA]
        )
        table = files.to_table()
        found = {f.name: _decode(table[f.name].combine_chunks(), f) for f in table.schema}
        stepped = ("actions", "rewards", "terminations", "truncations")
        yield _minari().EpisodeData(
            id=number,
            observations=found["observations"],
            infos=found.get("infos", {}),
            **{name: _without_last(found[name]) for name in stepped},
        )


def _decode(values: Any, field: Any) -> Any:
    """An Arrow array as an array, or a dict of them."""
    types = _minari("pyarrow").types
    if types.is_struct(field.type):
        return {f.name: _decode(v, f) for f, v in zip(field.type, values.flatten(), strict=True)}
    if types.is_fixed_size_list(field.type):
        sizes = (field.metadata or {}).get(b"shape", b"-1").split(b",")
        flat = values.flatten().to_numpy(zero_copy_only=False)
        return flat.reshape(len(values), *map(int, filter(None, sizes)))
    return values.to_numpy(zero_copy_only=False)


def _without_last(value: Any) -> Any:
    """Arrow pads what a step has to the length of the observations."""
    return (
        {k: _without_last(v) for k, v in value.items()} if isinstance(value, dict) else value[:-1]
    )


def chunks(dataset: Any, folder: Path, options: LoadOptions) -> Chunks:
    """The transitions of a dataset, which is read an episode at a time."""
    cache: dict[str, Any] = {}
    episodes, steps = _read(dataset, folder), 0
    for number in range(dataset.total_episodes):
        where = f"Episode {number} of {folder}"
        try:
            episode = next(episodes)
        except _DAMAGE as error:
            if type(error) is ValueError:  # Arrow reports damage with a subclass.
                raise ValueError(f"{where} cannot be decoded by Minari: {error}.") from error
            raise unreadable(where, error) from error
        space = dataset.observation_space
        observations = _typed(episode.observations, space, "observations", where, cache)
        if isinstance(getattr(space, "spaces", None), tuple):
            observations = {"observation": observations}
        entries = {
            "observations": observations,
            "actions": _typed(episode.actions, dataset.action_space, "actions", where, cache),
            "rewards": episode.rewards,
            "terminations": episode.terminations,
            "truncations": episode.truncations,
        }
        infos = by_name(episode.infos or {}, "infos/")
        has_cost = np.size(infos.get("infos/cost", ())) - len(episode) in (0, 1)
        has_cost &= "infos/cost" in infos.keys() - options.keys.values()
        for role, name in {**({"cost": "infos/cost"} if has_cost else {}), **options.keys}.items():
            if name in infos:  # The first row is that of the reset.
                rows, is_outcome = (
                    infos[name],
                    role in ("reward", "cost", "terminated", "truncated"),
                )
                if getattr(rows, "dtype", None) == np.object_:  # Arrow's lists of any length.
                    rows = np.stack(rows)
                if np.shape(rows)[:1] == (len(episode) + 1,):
                    rows = rows[1:] if is_outcome else rows[:-1]
                entries[name if role in options.keys else role] = rows
        arrays = episode_arrays(entries, options, where, typed=True)
        if not number:
            sizes = arrays.sizes().items()
            options.scratch.check(
                {k: size * dataset.total_steps // arrays.steps for k, size in sizes}
            )
        steps += arrays.steps
        yield from arrays.chunks()
    if steps != dataset.total_steps:
        raise unreadable(folder, f"it has {steps:,} steps, but lists {dataset.total_steps:,}")


def _episodes(parts: Iterable[tuple[Leaves, Groups]]) -> Iterator[Leaves]:
    pending: list[Leaves] = []
    for chunk, _ in parts:
        start = 0
        for stop in (chunk[DONE][:, 0].nonzero()[:, 0] + 1).tolist():
            pending.append({path: rows[start:stop] for path, rows in chunk.items()})
            yield {path: torch.cat([piece[path] for piece in pending]) for path in chunk}
            pending, start = [], stop
        pending.append({path: rows[start:] for path, rows in chunk.items()})


def _nest(arrays: Mapping[tuple[str, ...], Any]) -> Any:
    if () in arrays:
        return arrays[()]
    names = dict.fromkeys(path[0] for path in arrays)
    return {n: _nest({p[1:]: a for p, a in arrays.items() if p[0] == n}) for n in names}


def _space(value: Any) -> Any:
    """The widest space for these rows: transitions do not record their bounds."""
    from gymnasium import spaces

    if isinstance(value, dict):
        return spaces.Dict({name: _space(inner) for name, inner in value.items()})
    low, high = (-np.inf, np.inf) if value.dtype.kind == "f" else (0, 1)
    if value.dtype.kind in "iu":
        low, high = np.iinfo(value.dtype).min, np.iinfo(value.dtype).max
    return spaces.Box(low, high, value.shape[1:], value.dtype)


def write(folder: Path, parts: Iterable[tuple[Leaves, Groups]], target: Path) -> None:
    """Write chunks of rows into an empty folder, which will become `target`."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    # Under Minari's root, the folders above a dataset are the namespace in its id.
    name = target.relative_to(root).as_posix() if target.is_relative_to(root) else target.name
    minari, storage = _minari(), None
    buffer = _minari("minari.data_collector").EpisodeBuffer
    if not _ID.fullmatch(name):
        raise ValueError(f"Minari names a dataset like cheetah-v0, but the folder is {name!r}.")
    outcomes = [("next", "reward"), TERMINATED, TRUNCATED]
    for number, episode in enumerate(_episodes(parts)):
        rows = {path: as_array(values) for path, values in episode.items()}
        seen = [
            path for path in rows if ("next", *path) in rows and ("next", *path) not in outcomes
        ]
        seen = [path for path in seen if path != ("done",)]
        actions = {path[1:]: values for path, values in rows.items() if path[0] == "action"}
        if not (seen and actions and outcomes[0] in rows):
            raise ValueError(
                'Minari needs observations, "action" and ("next", "reward"), but the data holds '
                f"{show(*rows)}. Save it in rlkit's format."
            )
        for path in seen:
            if not np.array_equal(rows[path][1:], rows["next", *path][:-1], equal_nan=True):
                raise ValueError(
                    f"In episode {number}, {show(('next', *path))} is not the following row's "
                    f"{show(path)}, and Minari keeps only one of them. Save it in rlkit's format."
                )
        observations = _nest({p: np.concatenate([rows[p][:1], rows["next", *p]]) for p in seen})
        observations = observations["observation"] if seen == [("observation",)] else observations
        costs = None if ("cost",) in seen else rows.get(("next", "cost"))
        if storage is None:
            storage = _minari("minari.dataset.minari_storage").MinariStorage.new(
                folder / "data", _space(observations), _space(_nest(actions)), jpeg_encoding=False
            )
            storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
        rewards, terminations, truncations = (rows[path].reshape(-1) for path in outcomes)
        infos = {} if costs is None else {"cost": np.append(0, costs).astype(costs.dtype)}
        each = buffer(
            observations=observations,
            actions=_nest(actions),
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
            infos=infos,
        )
        storage.update_episodes([each])
