"""The static sizes of a compiled sweep."""

from typing import NamedTuple

from jqr.core.threads import on_cpu

_SMALL_SAMPLE = 2**10  # Padded rows up to which a few rows can move a local line far.
_LARGE_SAMPLE = 2**14  # Padded rows beyond which approximate lines repay their compilation.


class SweepLayout(NamedTuple):
    """Array sizes that are fixed at compile time. Only `pilot_bins` can change a result.

    Attributes:
        rows: The length to which the sorted data are padded, a power of two.
        lane_points: The most evaluation points in one lane.
        block: The rows that are read from a window at a time.
        screen_points: The most points that one screen serves, and the number of rows that it sums
            directly at each kink of the kernel.
        groups: The number of groups into which a screen deals the rows, a power of two.
        group_size: The rows nearest the line that a screen keeps from each group.
        lookahead: The points that one step can certify.
        lanes: The lanes that advance together.
        pilot_bins: The most bins of rows behind the pilot's smoothing splines.
    """

    rows: int
    lane_points: int
    block: int
    screen_points: int
    groups: int
    group_size: int = 8
    lookahead: int = 4
    lanes: int = 16
    pilot_bins: int = 4096

    @property
    def small(self) -> bool:
        """Whether the sample is so small that the line moves far from one point to the next."""
        return self.rows <= _SMALL_SAMPLE

    @property
    def approximates(self) -> bool:
        """Whether to start from a preliminary fit, and extrapolate to points many rows apart."""
        return self.rows > _LARGE_SAMPLE


# Tuned for speed on a CPU, which experiments/local_speed.py measures. Wider windows repay screens
# that serve more points and keep more candidates, though these take longer to compile.
_CPU = (
    SweepLayout(2**10, lane_points=512, block=64, screen_points=28, groups=8, pilot_bins=128),
    SweepLayout(2**14, lane_points=2048, block=256, screen_points=60, groups=16, pilot_bins=1024),
    SweepLayout(2**17, lane_points=16384, block=512, screen_points=120, groups=32, lookahead=8),
    SweepLayout(
        2**20,
        lane_points=16384,
        block=1024,
        screen_points=248,
        groups=64,
        group_size=12,
        lookahead=8,
    ),
)
# A step takes a GPU about as long for a thousand lanes as for one, and each turn of a loop waits
# for the host. So it gets many lanes, and reads long windows in large blocks. These were tuned on
# an H100, for the sweep of experiments/device.py alone.
_GPU_LANES, _GPU_LANE_POINTS, _GPU_BLOCK = 1600, 2048, 8192


def layout_for(rows: int) -> SweepLayout:
    """The layout for a sample. Each serves a wide range of sizes, so that few samples recompile."""
    layout = next((layout for layout in _CPU if rows + layout.block <= layout.rows), _CPU[-1])
    if not on_cpu():
        layout = layout._replace(
            lanes=_GPU_LANES,
            lane_points=min(layout.lane_points, _GPU_LANE_POINTS),
            block=_GPU_BLOCK if layout.approximates else layout.block,
        )
    return layout._replace(rows=max(layout.rows, 1 << (rows + layout.block - 1).bit_length()))
