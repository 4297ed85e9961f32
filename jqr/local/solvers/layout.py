"""The static sizes of a compiled sweep. They change its speed and never its results."""

from typing import NamedTuple

from jqr.core.threads import on_cpu


class Layout(NamedTuple):
    rows: int  # Length of the padded table.
    stretch: int  # Most points in one walk.
    block: int  # Rows read at a time from a window.
    run: int  # Most points served by one screen, and the rows it keeps at each kink.
    groups: int  # A screen keeps, in each of these,
    depth: int = 8  # this many rows that are nearest the line.
    look: int = 4  # Points that one step can certify.
    lanes: int = 16  # Walks made in step with one another.
    bins: int = 4096  # Most bins of rows behind the pilot curves.

    @property
    def anticipate(self) -> bool:
        """Whether to guess the next line where points are many rows apart."""
        return self.rows > 2**14


# Tuned on a CPU. Wider windows repay longer runs, more candidates and more compiling.
_CPU = (
    Layout(rows=2**10, stretch=512, block=64, run=28, groups=8, bins=128),
    Layout(rows=2**14, stretch=2048, block=256, run=60, groups=16, bins=1024),
    Layout(rows=2**17, stretch=16384, block=512, run=120, groups=32, look=8),
    Layout(rows=2**20, stretch=16384, block=1024, run=248, groups=64, depth=12, look=8),
)
# A step takes a GPU about as long for thousands of lanes as for one, so its walks are short.
_GPU_LANES, _GPU_STRETCH = 2048, 512


def layout_for(rows: int) -> Layout:
    """One layout serves a wide range of `rows`, so that another sample seldom recompiles."""
    layout = next((layout for layout in _CPU if rows + layout.block <= layout.rows), _CPU[-1])
    layout = layout._replace(rows=max(layout.rows, 1 << (rows + layout.block - 1).bit_length()))
    if on_cpu():
        return layout
    stretch = min(layout.stretch, _GPU_STRETCH)
    return layout._replace(lanes=_GPU_LANES, stretch=stretch)
