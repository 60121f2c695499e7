"""How each ATen operator is lowered to values. Importing the modules fills the table."""

from rlkit.graphs.cpu.rules import (  # noqa: F401
    activations,
    elementwise,
    indexing,
    products,
    reductions,
    shapes,
)
from rlkit.graphs.cpu.rules.table import RULES, LeftToTorch

__all__ = ["RULES", "LeftToTorch"]
