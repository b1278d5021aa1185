"""Lays out a folded graph from left to right, so that no edge passes behind a box."""

from dataclasses import dataclass, field
from statistics import fmean
from unicodedata import east_asian_width

from perdure._ui.folding import Box

WIDTH, HEIGHT, LANE_HEIGHT = 172, 56, 2
LINE_LENGTH, LINE_HEIGHT = 16, 16  # of a name, in narrow characters and in pixels
ACROSS, DOWN, MARGIN = 44, 14, 6  # the gaps


@dataclass(eq=False)
class Slot:
    """A place in a column of the graph.

    It holds a box or, as a lane, carries the edges of a box further left past this column.
    `sources` are the slots that its edges come from.
    """

    box: Box
    is_lane: bool
    x: int
    sources: list["Slot"] = field(default_factory=list)
    y: int = 0  # of its middle

    @property
    def height(self) -> int:
        if self.is_lane:
            return LANE_HEIGHT
        name = self.box.steps[0].name if len(self.box.steps) == 1 else ""
        return HEIGHT + LINE_HEIGHT * (len(lines(name)) - 1)


@dataclass
class Drawing:
    """The geometry of a graph, in pixels, for the template that writes its SVG."""

    width: int
    height: int
    boxes: list[Slot]
    edges: list[str]  # SVG paths
    box_width: int = WIDTH
    line_height: int = LINE_HEIGHT


def draw(columns: list[list[Box]]) -> Drawing:
    """Give each box a position and each edge a path."""
    grid = _slots(columns)
    height = max(map(_height, grid)) + 2 * MARGIN
    for column in grid:
        # Level with its sources, to keep crossings few.
        column.sort(key=lambda slot: fmean([source.y for source in slot.sources] or [0]))
        top = (height - _height(column)) // 2
        for slot in column:
            slot.y = top + slot.height // 2
            top += slot.height + DOWN
    slots = [slot for column in grid for slot in column]
    return Drawing(
        slots[-1].x + WIDTH + MARGIN,
        height,
        [slot for slot in slots if not slot.is_lane],
        [_path(source, slot) for slot in slots for source in slot.sources],
    )


def lines(name: str) -> list[str]:
    """A name, wrapped to fit its box. SVG does not wrap text itself."""
    wrapped, room = [""], float(LINE_LENGTH)
    for character in name:
        is_wide = east_asian_width(character) in "WF" or character in "MWmw@%"
        width = 1.7 if is_wide else 1.25 if character.isupper() else 1
        if width > room + 0.9:
            wrapped.append("")
            room = LINE_LENGTH
        wrapped[-1] += character
        room -= width
    return wrapped


def _slots(columns: list[list[Box]]) -> list[list[Slot]]:
    """Each column's boxes, and a lane for every earlier box whose edges must cross it."""
    last_needed = {
        parent: index for index, boxes in enumerate(columns) for b in boxes for parent in b.parents
    }
    grid: list[list[Slot]] = []
    for index, boxes in enumerate(columns):
        x = MARGIN + index * (WIDTH + ACROSS)
        left = {slot.box: slot for slot in grid[-1]} if grid else {}
        passing = [box for box in left if last_needed.get(box, 0) > index]
        grid.append(
            [Slot(box, False, x, [left[parent] for parent in box.parents]) for box in boxes]
            + [Slot(box, True, x, [left[box]]) for box in passing]
        )
    return grid


def _height(column: list[Slot]) -> int:
    return sum(slot.height + DOWN for slot in column) - DOWN


def _path(start: Slot, end: Slot) -> str:
    """The SVG path of an edge between neighbouring columns."""
    bend = end.x - ACROSS // 2
    curve = f"M{start.x + WIDTH} {start.y}C{bend} {start.y} {bend} {end.y} {end.x} {end.y}"
    return f"{curve}h{WIDTH}" if end.is_lane else curve
