"""A figure that needs no display, and non-overlapping labels."""

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#666666"  # colour-blind safe
DIRECTIONS = ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (1, -1), (-1, 1), (-1, -1))
DISTANCES = (7, 14, 24, 36)  # in points
MARKER_PIXELS = 16


def create_figure(width: float, height: float, title: str) -> Figure:
    figure = Figure(figsize=(width, height), dpi=130, layout="constrained")
    FigureCanvasAgg(figure)
    figure.suptitle(title)
    return figure


def label_points(axes: Axes, points: np.ndarray, labels: Sequence[str], others: np.ndarray) -> None:
    """Put each label at the nearest offset where it covers no label, no point and none of `others`."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # or the axes would move under the labels
    corners = axes.transData.transform(np.concatenate([points, others])) - MARKER_PIXELS / 2
    occupied = [Bbox.from_bounds(x, y, MARKER_PIXELS, MARKER_PIXELS) for x, y in corners]
    for point, label in zip(points, labels, strict=True):
        text = axes.annotate(label, point, (0, 0), textcoords="offset points", fontsize=9, parse_math=False)
        candidates = []
        for distance, (right, up) in itertools.product(DISTANCES, DIRECTIONS):
            placement = {
                "position": (distance * right, distance * up),
                "ha": ("right", "center", "left")[right + 1],
                "va": ("top", "center", "bottom")[up + 1],
            }
            text.set(**placement)
            box = text.get_window_extent().padded(1)
            overlap_count = box.count_overlaps(occupied) + (axes.bbox.count_contains(box.corners()) < 4)
            candidates.append((overlap_count, distance, placement, box))
            if not overlap_count:
                break
        _, distance, placement, box = min(candidates, key=lambda candidate: candidate[0])
        text.set(**placement)
        occupied.append(box)
        if distance > DISTANCES[0]:
            leader = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5}
            axes.annotate("", point, text.xyann, textcoords="offset points", arrowprops=leader)
