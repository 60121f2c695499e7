"""Turn a function over tensors into one compiled graph, and on a GPU into one CUDA graph."""

from rlkit.graphs.compiled import Compiled
from rlkit.graphs.graph import Graph

__all__ = ["Compiled", "Graph"]
