"""Results as Markdown, aligned so that the same text reads well in a terminal."""

from pathlib import Path

from benchmarks.engines import DBOS_POSTGRES, DBOS_SQLITE, HUEY, PERDURE, TEMPORAL, TITLES
from benchmarks.figures import Comparison, Figure, OnPostgres, Round, Summary, Target, summarise
from benchmarks.results import Results
from benchmarks.workloads import FLOOR

BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"
TIMES = "\N{MULTIPLICATION SIGN}"
ABSENT = "-"


def render(results: Results) -> str:
    comparisons = list(results.figures(Comparison))
    sections = {
        "Beside the peers": _side_by_side(results, [c for c in comparisons if c[0].lead_over_dbos]),
        "Beside the peers, with no target": _side_by_side(
            results, [c for c in comparisons if not c[0].lead_over_dbos]
        ),
        "On PostgreSQL": [_on_postgres(*figure) for figure in results.figures(OnPostgres)],
        "On its own": [_alone(*figure) for figure in results.figures(Figure)],
    }
    # The floor is measured again in each part of a run.
    counts = [len(each) for name, each in results.rounds.items() if name != FLOOR]
    rounds = max(counts, default=len(results.rounds.get(FLOOR, ())))
    parts = [f"`{results.command}` on {results.date}; rounds: up to {rounds}.\n{results.machine}."]
    if results.quick:
        parts.append("Quick run: sizes are far below those in the titles, so verdicts mean little.")
    parts += [f"### {title}\n\n{_table(rows)}" for title, rows in sections.items() if rows]
    if results.failures:
        parts.append("### Failed\n\n" + "\n".join(f"- {trial}" for trial in results.failures))
    return "\n\n".join(parts)


def replace_results(page: Path, text: str) -> None:
    before, begin, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"{page} needs the line {BEGIN}, and after it {END}")
    page.write_text(f"{before}{BEGIN}\n{text}\n{END}{after}", encoding="utf-8")


def number(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,.3f}".rstrip("0").rstrip(".")


def _side_by_side(
    results: Results, comparisons: list[tuple[Comparison, list[Round]]]
) -> list[dict[str, str]]:
    rows = []
    for comparison, rounds in comparisons:
        row = {"Workload": comparison.title, "Unit": comparison.unit}
        for engine in results.engines:
            row[TITLES[engine]] = _spread(summarise(rounds, comparison.of(engine)))
        goal = comparison.lead_over_dbos
        for peer, limit in ((DBOS_SQLITE, goal), (HUEY, goal and 1), (TEMPORAL, None)):
            if {PERDURE, peer} <= set(results.engines):
                lead = summarise(rounds, comparison.lead(PERDURE, over=peer))
                row[f"Lead over {TITLES[peer]}"] = _lead(lead, limit)
        rows.append(row)
    return rows


def _on_postgres(comparison: OnPostgres, rounds: list[Round]) -> dict[str, str]:
    lead = summarise(rounds, comparison.lead(comparison.ours, over=DBOS_POSTGRES))
    return {
        "Workload": comparison.title,
        "Unit": comparison.unit,
        "Perdure": _spread(summarise(rounds, comparison.of(comparison.ours))),
        "DBOS": _spread(summarise(rounds, comparison.of(DBOS_POSTGRES))),
        "Lead": _lead(lead, comparison.lead_over_dbos),
    }


def _lead(lead: Summary | None, limit: float | None) -> str:
    cell = _spread(lead, "x")
    if lead and limit:
        cell += f"; target {number(limit)}{TIMES} {_verdict(lead, Target('at least', limit))}"
    return cell


def _alone(figure: Figure, rounds: list[Round]) -> dict[str, str]:
    summary, target = summarise(rounds, figure.value), figure.target
    return {
        "Workload": figure.title,
        "Measured": _spread(summary, figure.unit),
        "Target": f"{target.bound} {target.limit:,g}{_suffix(figure.unit)}" if target else "",
        "Verdict": _verdict(summary, target) if summary and target else "",
    }


def _verdict(summary: Summary, target: Target) -> str:
    return "met" if target.is_met_by(summary.median) else "**missed**"


def _spread(summary: Summary | None, unit: str = "") -> str:
    if summary is None:
        return ABSENT
    text = number(summary.median) + _suffix(unit)
    if summary.median and summary.low != summary.high:
        text += f" ±{(summary.high - summary.low) / 2 / abs(summary.median):.0%}"
    return text


def _suffix(unit: str) -> str:
    return {"": "", "x": TIMES, "%": "%"}.get(unit, f" {unit}")


def _table(rows: list[dict[str, str]]) -> str:
    widths = {head: max(len(head), *(len(row[head]) for row in rows)) for head in rows[0]}
    heads = {head: head for head in widths}
    rule = {head: "-" * width for head, width in widths.items()}
    return "\n".join(
        "| " + " | ".join(row[head].ljust(width) for head, width in widths.items()) + " |"
        for row in [heads, rule, *rows]
    )
