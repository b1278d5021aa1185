"""The comparisons that have a target, as an SVG: a panel for each, with a bar for each engine."""

from html import escape
from math import ceil

from benchmarks.engines import PERDURE, TITLES
from benchmarks.figures import Comparison, Round, summarise
from benchmarks.report import number
from benchmarks.results import Results

MARGIN, HEADING = 20, 44
COLUMNS, PANEL_WIDTH = 2, 430
LABEL_WIDTH, LONGEST_BAR, LINE = 118, 190, 20
INK, FAINT_INK, OURS, THEIRS = "#1f2328", "#59636e", "#0969da", "#afb8c1"


def render(results: Results) -> str:
    comparisons = [each for each in results.figures(Comparison) if each[0].lead_over_dbos]
    panel_height = LINE * (len(results.engines) + 2)
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    height = MARGIN + HEADING + panel_height * ceil(len(comparisons) / COLUMNS)
    heading = "No-op steps, every commit synced. A longer bar is faster."
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img"'
        ' font-family="system-ui, sans-serif" font-size="12">',
        f"<title>{heading}</title>",
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',  # for dark pages
        _text(MARGIN, MARGIN + 12, heading, FAINT_INK),
    ]
    for index, (comparison, rounds) in enumerate(comparisons):
        row, column = divmod(index, COLUMNS)
        x, y = MARGIN + column * PANEL_WIDTH, MARGIN + HEADING + row * panel_height
        panel = _panel(comparison, rounds, results.engines)
        elements += [f'<g transform="translate({x} {y})">', *panel, "</g>"]
    return "\n".join([*elements, "</svg>\n"])


def _panel(comparison: Comparison, rounds: list[Round], engines: list[str]) -> list[str]:
    summaries = {engine: summarise(rounds, comparison.of(engine)) for engine in engines}
    medians = {engine: summary.median for engine, summary in summaries.items() if summary}
    speeds = {engine: m if comparison.is_rate else 1 / m for engine, m in medians.items()}
    elements = [_text(0, 0, comparison.title.replace("`", ""), INK, weight=600)]
    for line, (engine, speed) in enumerate(speeds.items(), 1):
        y, length = line * LINE, ceil(LONGEST_BAR * speed / max(speeds.values()))
        fill, ink = (OURS, INK) if engine == PERDURE else (THEIRS, FAINT_INK)
        elements += [
            _text(0, y, TITLES[engine], ink),
            f'<rect x="{LABEL_WIDTH}" y="{y - 11}" width="{length}" height="14" fill="{fill}"/>',
            _text(LABEL_WIDTH + length + 6, y, f"{number(medians[engine])} {comparison.unit}", ink),
        ]
    return elements


def _text(x: float, y: float, text: str, fill: str, weight: int = 400) -> str:
    return f'<text x="{x:.0f}" y="{y}" fill="{fill}" font-weight="{weight}">{escape(text)}</text>'
