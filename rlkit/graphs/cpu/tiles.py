"""Write the kernel of a matrix product: tiles of the result that stay in registers."""

from rlkit.graphs.cpu.ir import Function, Index, Lanes, position
from rlkit.graphs.cpu.target import Target
from rlkit.graphs.cpu.values import Product


class Tiles:
    """The `function` of a product. Its words are the addresses of `views`.

    A step of a tile loads one row of a panel, and adds it to each of its own rows, times one number
    of the left matrix. The panel stays in the first cache while the tiles go down the result.
    """

    def __init__(self, product: Product, target: Target) -> None:
        self.function, self.views = (f := Function()), [product.target, *product.reads]
        result, left, right = self.views
        self._arrays = [f.array(f.words.load(i), view.dtype) for i, view in enumerate(self.views)]
        batch, panels, _, width = right.shape
        height = 8 if width * result.dtype.itemsize == target.vector_bytes else 6
        tiles, rest = divmod(left.shape[1], height)
        heights = [rest] if rest else []
        if tiles and 0 < rest < 4:  # So few sums would wait for each other.
            tiles, heights = tiles - 1, [(height + rest) // 2, (height + rest + 1) // 2]

        def panel(layer: Index, number: Index) -> None:
            f.loop(tiles, lambda i: self._tile(layer, number, i * height, height))
            for i, rows in enumerate(heights):
                self._tile(layer, number, tiles * height + sum(heights[:i]), rows)

        f.loop(batch, lambda layer: f.loop(panels, lambda number: panel(layer, number)))

    def _tile(self, layer: Index, panel: Index, top: Index, height: int) -> None:
        f, (result, left, right), (c, a, b) = self.function, self.views, self._arrays
        *_, depth, width = right.shape
        unrolled = 4 if depth % 4 == 0 and height >= 6 else 1

        def step(turn: Index, *sums: Lanes) -> list[Lanes]:
            totals, k = list(sums), turn * unrolled
            down = position([layer, panel, k, 0], right.strides)
            across = position([layer, top, k], left.strides)
            for j in range(unrolled):
                row = b.load(down + j * right.strides[2], width)
                for i in range(height):
                    number = a.load(across + (i * left.strides[1] + j * left.strides[2]))
                    totals[i] = row.fma(number, totals[i])
            return totals

        zeros = [f.constant(0, result.dtype).spread(width)] * height
        corner = position([layer, top, panel * width], result.strides)
        for i, total in enumerate(f.loop(depth // unrolled, step, *zeros)):
            c.store(corner + i * result.strides[1], total, width)
