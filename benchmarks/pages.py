"""Write measured figures into the manual, between `<!-- name -->` and `<!-- end -->`."""

import re
from pathlib import Path

from .harness import optional

DOCS = Path(__file__).parents[1] / "docs"


def cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)


def table(rows):
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(row.get(name, "")) for name in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def replace_section(page, name, text):
    pattern = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
    old = (DOCS / page).read_text(encoding="utf-8")
    new = re.sub(pattern, lambda found: f"{found[1]}{text}\n{found[2]}", old, flags=re.S)
    (DOCS / page).write_text(new, encoding="utf-8")


def chart(reports):
    pyplot = optional("matplotlib.pyplot")
    figure, axes = pyplot.subplots(figsize=(9, 0.3 * len(reports) + 1), layout="constrained")
    for height, report in enumerate(reports):
        ratios = [row["ratio"] for row in report["rows"] if "ratio" in row]
        axes.semilogx(ratios, [height] * len(ratios), "o", color="#2a6099", alpha=0.5, markersize=5)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.set_yticks(range(len(reports)), [report["title"] for report in reports])
    axes.set_xticks(ticks := [0.1, 0.3, 1, 3, 10, 30, 100], [f"{tick:g}×" for tick in ticks])
    axes.set_xlabel("Speed over the fastest peer; a dot for each case")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.savefig(DOCS / "speed.png", dpi=90)


def _machines(results):
    machines = dict.fromkeys(suite["machine"] for suite in results.values())
    return "\n".join(f"- {each}" for each in machines)


def _raced(results):
    return [
        report for suite in results.values() for report in suite["reports"] if "worst" in report
    ]


def _overview(raced):
    return table(
        [
            {"benchmark": r["title"], "geometric mean": r["mean"], "worst case": r["worst"]}
            for r in raced
        ]
    )


def write_speed(results):
    chart(_raced(results))
    replace_section("speed.md", "machine", _machines(results))
    replace_section("speed.md", "overview", _overview(_raced(results)))


def write_modelled(reports):
    *modelled, counts = reports
    costs = [{"card": r["title"], "mean": 1 / r["mean"], "worst": 1 / r["worst"]} for r in modelled]
    replace_section("backends.md", "modelled", table(costs))
    rows = [{name: row[name] for name in ("case", "launches", "syncs")} for row in counts["rows"]]
    replace_section("backends.md", "counts", table(rows))


def write(results):
    """Modelled costs go to backends.md, and every measured race to speed.md."""
    measured = dict(results)
    if "gpu" in results and results["gpu"]["reports"][0]["title"].startswith("Modelled"):
        write_modelled(measured.pop("gpu")["reports"])
    if measured:
        write_speed(measured)
