"""Python values as they were at one moment: a quick test that they still are, and a way back."""

from operator import attrgetter, getitem, is_
from typing import Any

import numpy as np
from torch import Tensor

from rlkit.graphs.introspection import Attributes, cached_by

hooks_of = attrgetter("_backward_hooks")


class Guards:
    """Each kind of guard is a list, which one call into C compares."""

    def __init__(self) -> None:
        self._empty: list[Any] = []  # containers that stay empty
        self._unhooked: list[Tensor] = []  # weights that stay without hooks
        self._equal: tuple[list[Any], list[Any]] = [], []  # containers, and their copies
        self._sized: tuple[list[Any], list[int]] = [], []  # containers, and their lengths
        # Owners, keys and values, of items and then of attributes that stay the very object.
        self._same: tuple[list[Any], list[Any], list[Any]] = [], [], []
        self._attributes: tuple[list[Any], list[Any], list[Any]] = [], [], []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._caches: list[tuple[object, list[int], object]] = []
        # What only `restore` needs: whole containers, and single entries.
        self._copies: list[tuple[Any, Any]] = []
        self._entries: list[tuple[Any, Any, Any]] = []

    def container(self, box: Any, *, whole: bool) -> None:
        """It stays equal to what it is, or if not `whole` keeps its length."""
        copy = dict(box) if isinstance(box, dict) else box.copy()
        self._copies.append((box, copy))
        if not box:
            self._empty.append(box)
        elif whole:
            self._equal[0].append(box)
            self._equal[1].append(copy)
        else:
            self.length(box)

    def length(self, box: Any) -> None:
        self._sized[0].append(box)
        self._sized[1].append(len(box))

    def same(self, box: Any, key: Any) -> None:
        """`box[key]` stays the very object."""
        columns, value = self._same, box[key]
        if isinstance(box, Attributes) and isinstance(box.owner, type):
            box = vars(box.owner)
        elif isinstance(box, Attributes) and hasattr(box.owner, key):
            columns, box = self._attributes, box.owner
        for column, item in zip(columns, (box, key, value), strict=True):
            column.append(item)

    def array(self, array: np.ndarray) -> None:
        self._arrays.append((array, array.tobytes()))

    def cache(self, function: object) -> tuple[object, ...]:
        """A cached function keeps holding the very objects, which are returned."""
        held = cached_by(function)
        self._caches.append((function, list(map(id, held)), held))
        return held

    def unhooked(self, weight: Tensor) -> None:
        self._unhooked.append(weight)

    def remember(self, box: Any, key: Any) -> None:
        """Have `restore` put back one entry of a namespace that is not guarded as a whole."""
        self._entries.append((box, key, box[key]))

    def hold(self) -> bool:
        """Whether nothing has changed. May err towards no."""
        (boxes, keys, values), (owners, names, attributes) = self._same, self._attributes
        try:
            return (
                not any(self._empty)
                and not any(map(hooks_of, self._unhooked))
                and all(map(is_, map(getitem, boxes, keys), values))
                and all(map(is_, map(getattr, owners, names), attributes))
                and self._equal[0] == self._equal[1]
                and list(map(len, self._sized[0])) == self._sized[1]
                and all(array.tobytes() == content for array, content in self._arrays)
                and all(list(map(id, cached_by(f))) == ids for f, ids, _ in self._caches)
            )
        except (AttributeError, LookupError, RuntimeError, ValueError):  # Or `==` met a new array.
            return False

    def restore(self) -> None:
        """Put back every Python value, and which tensor each place held."""
        for box, copy in self._copies:
            if list(map(id, box)) != list(map(id, copy)):
                box.clear()
                if not isinstance(box, dict):
                    (box.update if isinstance(box, set) else box.extend)(copy)
            for key, value in copy.items() if isinstance(box, dict) else ():
                if key not in box or box[key] is not value:
                    box[key] = value
        for box, key, value in self._entries:
            if box[key] is not value:
                box[key] = value
        for array, content in self._arrays:
            if array.tobytes() != content:
                array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)
