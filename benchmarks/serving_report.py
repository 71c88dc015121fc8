"""Prints the serving benchmark's results as a table, and plots them.

python -m benchmarks.serving_report results/results.json --plot serving.png
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.opening import argument_parser

Result = dict[str, Any]

# Heading: (summary field, factor, format)
_COLUMNS = {
    "Frames/s": ("frames_per_s", 1, ",.0f"),
    "Requests/s": ("throughput_qps", 1, ".1f"),
    "First audio p50, ms": ("audio_ttfp_median_s", 1000, ",.0f"),
    "p95, ms": ("audio_ttfp_p95_s", 1000, ",.0f"),
    "p99, ms": ("audio_ttfp_p99_s", 1000, ",.0f"),
    "First chunk, frames": ("first_chunk_frames_median", 1, ".0f"),
    "RTF": ("rtf_mean", 1, ".3f"),
    "Cached": ("cached_share", 1, ".0%"),
    "Done": ("completed_requests", 1, "d"),
    "Stalled": ("stalled_requests", 1, "d"),
    "Failed": ("failed_requests", 1, "d"),
    "Guard events": ("guard_events", 1, "d"),
}
_COMPARED = ("Frames/s", "First audio p50, ms", "First chunk, frames", "Stalled")
HEADER = f"| Server | Load | Streams | {' | '.join(_COLUMNS)} |\n|---|---|--:|"
HEADER += "--:|" * len(_COLUMNS)


def table_rows(result: Result) -> str:
    """A Markdown row for the main load, and one for each kind of request beside it."""
    rows = [(result["variant"] or "default", result["streams"], result["summary"])]
    for kind, summary in result["beside"].items():
        paces = "/".join(f"{pace:.1f}" for pace in summary.get("ms_per_frame_by_quarter", ()))
        name = f"one of its {kind}, ms a frame by quarter {paces}" if paces else f"its {kind}"
        rows.append((name, "", summary))
    return "\n".join(
        f"| {result['server']} | {load} | {streams} | "
        + " ".join(f"{_cell(summary, heading)} |" for heading in _COLUMNS)
        for load, streams, summary in rows
    )


def _cell(summary: dict[str, Any], heading: str) -> str:
    key, factor, style = _COLUMNS[heading]
    return "-" if summary.get(key) is None else format(summary[key] * factor, style)


def _curves(results: Sequence[Result]) -> dict[str, dict[int, dict[str, Any]]]:
    """Summaries by server and streams: of the default load if it was run, and otherwise of all."""
    measured = [result for result in results if result["summary"]["completed_requests"]]
    curves: dict[str, dict[int, dict[str, Any]]] = {}
    for result in [result for result in measured if not result["variant"]] or measured:
        name = f"{result['server']} {result['variant']}".strip()
        curves.setdefault(name, {})[result["streams"]] = result["summary"]
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def side_by_side(results: Sequence[Result]) -> str:
    """A Markdown table with a column for each number of streams."""
    curves = _curves(results)
    levels = sorted({streams for curve in curves.values() for streams in curve})
    rows = [["Streams", "", *map(str, levels)], ["---", "---", *["--:"] * len(levels)]]
    for heading in _COMPARED:
        for number, (name, curve) in enumerate(curves.items()):
            cells = [_cell(curve.get(streams, {}), heading) for streams in levels]
            rows.append(["" if number else heading, name, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results: Sequence[Result], path: Path, title: str | None = None) -> None:
    """Throughput and first audio against streams. A cross marks a level with stalled streams."""
    from matplotlib.figure import Figure

    curves = _curves(results)
    if not curves:
        return
    figure = Figure(figsize=(10, 4), layout="constrained")
    card = (results[0]["gpu"] or "CPU").partition(",")[0]
    figure.suptitle(title or f"{card}, weights: {results[0]['weights']}")
    levels = sorted({streams for curve in curves.values() for streams in curve})
    for axes, heading in zip(figure.subplots(1, 2), _COMPARED, strict=False):
        key, factor, _ = _COLUMNS[heading]
        stalls = []
        for name, curve in curves.items():
            points = {streams: summary[key] * factor for streams, summary in curve.items()}
            axes.plot(list(points), list(points.values()), marker="o", label=name)
            stalls += [point for point in points.items() if curve[point[0]]["stalled_requests"]]
        if stalls:
            axes.plot(*zip(*stalls, strict=True), "kx", markersize=11, label="some streams stalled")
        axes.set_xscale("log", base=2)
        axes.set_xticks(levels, map(str, levels))
        axes.minorticks_off()
        axes.set(xlabel="Streams", ylabel=heading, ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argument_parser("serving_report", __doc__)
    parser.add_argument("files", type=Path, nargs="+", help="one or more results.json")
    parser.add_argument("--plot", type=Path, help="the picture to write")
    parser.add_argument("--title", help="of the picture; default: the card and the weights")
    arguments = parser.parse_args(argv)
    results = [result for path in arguments.files for result in json.loads(path.read_bytes())]
    print(HEADER, *map(table_rows, results), "", side_by_side(results), sep="\n")
    if arguments.plot:
        plot(results, arguments.plot, arguments.title)


if __name__ == "__main__":
    main()
