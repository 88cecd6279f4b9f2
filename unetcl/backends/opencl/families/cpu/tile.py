"""The register tile of kernels/cpu/tile.cl, chosen from the processor's vector width."""

from typing import NamedTuple

from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.graph.shape import Array, ceil_div


class RegisterTile(NamedTuple):
    lanes: int
    vectors: int  # side by side
    heights: tuple[int, int, int]  # the tallest first

    @property
    def rows(self) -> int:
        return self.heights[0]

    @property
    def panel(self) -> int:
        """Output channels that are computed together."""
        return self.lanes * self.vectors

    @property
    def defines(self) -> dict[str, int]:
        heights = zip(("ROWS", "FEWER_ROWS", "FEWEST_ROWS"), self.heights, strict=True)
        return {"VECTORS": self.vectors, **dict(heights)}

    def panels(self, outputs: int) -> int:
        return ceil_div(outputs, self.panel)

    def split_outputs(self, weights: Array) -> Array:
        """From [output]... to [panel][VECTORS][lanes]..., with zeros for outputs that do not exist."""
        return pad_axis(weights, 0, self.panel).reshape(-1, self.vectors, self.lanes, *weights.shape[1:])


# Floats in a register: the tile that fits the register file, as (vectors, heights).
_TILES = {
    4: (4, (6, 5, 4)),  # NEON: 24 sums in 32 registers
    8: (2, (6, 5, 4)),  # AVX2: 12 sums in 16 registers
    16: (2, (12, 8, 4)),  # AVX-512: 24 sums in 32 registers
}
_NARROW_ROWS = 12  # as in the kernel
_NARROW_COST = 1.2  # of the tile of half the width, which loads more for each product


def wide_tile(vector_width: int, lanes: int) -> RegisterTile:
    return RegisterTile(lanes, *_TILES[16 if vector_width >= 16 else lanes])


def choose_tile(vector_width: int, lanes: int, outputs: int) -> RegisterTile:
    """The wide tile, unless too much of its last panel would be empty."""
    wide = wide_tile(vector_width, lanes)
    narrow = RegisterTile(lanes, wide.vectors // 2, (_NARROW_ROWS,) * 3)
    wasteful = wide.panels(outputs) * wide.panel > _NARROW_COST * narrow.panels(outputs) * narrow.panel
    return narrow if wasteful else wide
