"""Fail if files of the package import each other in a circle.

import-linter's own contract for that takes a whole sub-package for one file.
"""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("rlkit", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    TopologicalSorter(imports).prepare()
except CycleError as error:
    sys.exit("These files import each other in a circle: " + " <- ".join(error.args[1]))
