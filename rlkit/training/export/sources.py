"""Finding out which inputs a result was computed from."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_ESCAPES = ("numpy", "item", "tolist", "__array__", "__bool__", "__int__", "__float__", "__index__")


class Sources(TorchFunctionMode):
    """Follows which of some tensors each block of memory was computed from."""

    def __init__(self, given: dict[str, Tensor]) -> None:
        super().__init__()
        # The tensor is kept so that its address is not used again.
        self.blocks = {_address(value): ({name}, value) for name, value in given.items()}
        self.escaped: set[str] = set()  # What went to Python or NumPy may be in any result.

    def of(self, tensor: Tensor) -> set[str]:
        return self.blocks.get(_address(tensor), (set(), None))[0] | self.escaped

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        names = set().union(*map(self.of, _tensors([args, list((kwargs or {}).values())])))
        if func.__name__ in _ESCAPES:
            self.escaped |= names
        for tensor in _tensors(args[0] if func.__name__ == "__setitem__" else result):
            self.blocks[_address(tensor)] = names | self.of(tensor), tensor
        return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
