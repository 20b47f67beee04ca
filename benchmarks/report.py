"""Turns the benchmarks' times into the tables and the plot of docs/performance.md.

    python -m benchmarks.report [RERUN.json ...]

A rerun is the `--out` of `benchmarks.kernels` for some cases, and joins the recorded times.
"""

import collections
import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

RESULTS = Path(__file__).parent / "results" / "h100.json"
EXPERT_RESULTS = RESULTS.with_name("h100_experts.json")
SPARSE_RESULTS = RESULTS.with_name("h100_sparse.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
PLOT = PAGE.with_name("speed.png")
EVERY = (1, 16, 64, 256, 1024, 4608)


@dataclasses.dataclass(frozen=True)
class Row:
    """One of our cases against a peer, whose time comes from the records of the same run."""

    case: str
    peer: str
    goals: dict[int, float]  # by tokens
    peer_time: Callable[[dict], float] | None = None

    def ratio(self, runs):
        """From the point's last run with both sides, since times drift from run to run."""
        for point in reversed(runs):
            with contextlib.suppress(KeyError):
                return self._ratio(point)
        return None

    def ratios(self, points):
        """Those of the points at which it was measured."""
        return [ratio for runs in points if (ratio := self.ratio(runs)) is not None]

    def _ratio(self, point):
        theirs = self.peer_time(point) if self.peer_time else time(point, self.peer)
        return theirs / time(point, self.case)


def time(point, case):
    return point[case]["microseconds"]


def goals(few=None, many=None, first=64):
    pairs = ((count, few if count <= 16 else many if count >= first else None) for count in EVERY)
    return {count: goal for count, goal in pairs if goal}


def sibling(case, other):
    """With few tokens the time follows the bytes, so those are evened out."""

    def peer_time(point):
        few = point[case]["tokens"] <= 16
        return time(point, other) * (point[case]["bytes"] / point[other]["bytes"] if few else 1)

    return Row(case, f"our {other}", goals(0.85, 0.85), peer_time)


def weight_only(case):
    alone = case.partition(" by ")[0]
    return Row(case, f"our {alone}", goals(few=0.9), lambda point: time(point, alone))


def eight_bit(case, peer, row_goals, *cases):
    def peer_time(point):
        return min(time(point, name) for name in cases or [peer]) + time(point, "quantizing x")

    return Row(case, peer, row_goals, peer_time)


ROWS = [
    *(Row(name, f"Humming {name}", goals(1.05, 1.0)) for name in ("int4", "int8", "mxfp4")),
    sibling("fp8", "int8"),
    *(Row(name, f"Humming {name}", goals(few=1.0)) for name in ("int3", "int2")),
    *(
        Row(name, "our int4", goals(gain, 1 / 1.1, 1024), lambda point: time(point, "int4"))
        for name, gain in (("int3", 1.2), ("int2", 1.55))
    ),
    sibling("nvfp4", "int4"),
    sibling("nf4", "int4"),
    Row("auto", "our int4", {16: 1 / 1.12}, lambda point: time(point, "int4")),
    Row("int4+2:4", "Humming int4", goals(few=1.25)),
    Row("int4+2:4", "cuBLAS bf16", goals(many=1.25, first=1024)),
    Row("2:4", "cuSPARSELt bf16", goals(1.55, 1.05)),
    eight_bit("w8a8+2:4", "cuSPARSELt int8", goals(many=1.02)),
    eight_bit("fp8 by fp8+2:4", "cuSPARSELt fp8", goals(many=1.02)),
    *(
        eight_bit(
            case,
            "the faster 8-bit cuBLAS",
            goals(many=0.95, first=256),
            "cuBLAS int8",
            "cuBLAS fp8",
        )
        for case in ("w8a8", "fp8 by fp8")
    ),
    *(
        row
        for case in ("int4 by fp8", "int4 by int8", "mxfp4 by fp8")
        for row in (
            Row(case, "cuBLAS bf16", goals(many=1.4, first=1024)),
            Row(case, f"Humming {case}", goals(many=1.1, first=1024)),
            weight_only(case),
        )
    ),
    Row("int4+2:4 by int8", "cuBLAS bf16", goals(many=2.0, first=1024)),
    Row("block fp8", "cuBLAS block fp8", goals(many=0.95, first=1024)),
    *(Row(f"dx through {name}", "XLA dx", goals(2.0, 0.95, 256)) for name in ("int4", "nf4")),
    Row("bf16, bias, gelu", "XLA bias, gelu", goals(many=1.05, first=1024)),
    Row("bf16 gated", "XLA gated", goals(many=1.05, first=1024)),
    Row("int4 on mma.sync", "cuBLAS bf16", goals(many=0.55, first=256)),
    Row(
        "int4, bias, gelu", "our int4", goals(1 / 1.03, 1 / 1.1), lambda point: time(point, "int4")
    ),
]
PLOTTED = ("int4+2:4", "int4", "w8a8+2:4", "w8a8", "int8", "2:4")
RECIPES = (*PLOTTED, "nf4", "nvfp4", "mxfp4", "fp8", "fp8 by fp8", "fp8 by fp8+2:4")
RECIPES += ("int4 by int8", "int4 by fp8", "mxfp4 by fp8", "int4+2:4 by int8", "block fp8")


def read_points(results):
    """By tokens, a point for each weight. A point is a list of runs, each with records by case."""
    points = collections.defaultdict(dict)
    for record in results["times"]:
        runs = points[record["tokens"]].setdefault((record["inputs"], record["outputs"]), {})
        runs.setdefault(record.get("run", 0), {})[record["case"]] = record
    return {
        tokens: [list(runs.values()) for runs in by_weight.values()]
        for tokens, by_weight in sorted(points.items())
    }


def add_rerun(path):
    results, rerun = (json.loads(file.read_text()) for file in (RESULTS, Path(path)))
    for key in ("card", "turns"):
        if rerun[key] != results[key]:
            raise ValueError(f"{path} has the {key} {rerun[key]!r}, but {RESULTS} {results[key]!r}")
    run = 1 + max(record.get("run", 0) for record in results["times"])
    results["times"] += [record | {"run": run} for record in rerun["times"]]
    RESULTS.write_text(json.dumps(results))


def table(headings, rows, text_columns=1):
    rule = ["---"] * text_columns + ["--:"] * (len(headings) - text_columns)
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (headings, rule, *rows))


def speedups(points, case):
    row = Row(case, "XLA bf16", {})
    return {tokens: row.ratios(group) for tokens, group in points.items()}


def speedup_table(points):
    rows = []
    for case in RECIPES:
        ratios = speedups(points, case).values()
        means = (f"{geometric_mean(values):.2f}" for values in ratios)
        rows.append([case, *means, f"{min(map(min, ratios)):.2f}"])
    return table(["Recipe, by tokens", *points, "Lowest point"], rows)


def peer_table(points):
    rows = []
    for row in ROWS:
        ratios = {t: found for t in row.goals if (found := row.ratios(points.get(t, [])))}
        if not ratios:
            continue
        means = [f"{geometric_mean(ratios[t]):.2f}" if t in ratios else "" for t in points]
        rows.append([row.case, row.peer, *means, f"{min(map(min, ratios.values())):.2f}"])
    return table(["Ours", "Peer, by tokens", *points, "Lowest point"], rows, 2)


def sparse_table(results):
    row, points = Row("2:4", "cuSPARSELt bf16", {}), read_points(results)
    columns = [row.ratios(group) for group in points.values()]
    weights = dict.fromkeys("{inputs} x {outputs}".format(**record) for record in results["times"])
    cells = [[f"{ratio:.2f}" for ratio in (*column, geometric_mean(column))] for column in columns]
    rows = zip([*weights, "Geometric mean"], *cells, strict=True)
    return table(["Weight, by tokens", *points], rows)


def shortfalls(points):
    """Means below their goal, and single points below 0.85 of it."""
    for row in ROWS:
        for tokens, goal in row.goals.items():
            ratios = row.ratios(points.get(tokens, []))
            if ratios and (geometric_mean(ratios) < goal or min(ratios) < 0.85 * goal):
                listed = ", ".join(f"{ratio:.2f}" for ratio in ratios)
                mean = geometric_mean(ratios)
                yield f"{row.case}, {tokens} tokens: {mean:.3f} for {goal:.2f} ({listed})"


def expert_table(records):
    rows = []
    for record in records:
        times = record["microseconds"]
        best = min(t for name, t in times.items() if name.startswith(("torch", "Pallas")))
        ours = (
            f"{times['bfloat16'] / times[r]:.2f}" if r in times else ""
            for r in ("int4", "int4+2:4", "2:4")
        )
        stack = "{} of {} x {}".format(*record["stack"])
        dense = f"{times['bfloat16']:,.0f}", f"{best / times['bfloat16']:.2f}"
        rows.append([stack, record["routing"], f"{record['rows']:,}", *dense, *ours])
    headings = [
        "Experts",
        "Routing",
        "Rows",
        "bf16, us",
        "Peer / bf16",
        "bf16 / int4",
        "bf16 / int4+2:4",
        "bf16 / 2:4",
    ]
    return table(headings, rows, 2)


def plot(points, card):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for case in PLOTTED:
        axes.plot(
            list(points),
            list(map(geometric_mean, speedups(points, case).values())),
            "o-",
            label=case,
        )
    axes.axhline(1, color="black", linewidth=1)
    axes.set(
        xscale="log", xlabel="Tokens", ylabel="Times as fast as XLA in bfloat16", ylim=(0, None)
    )
    axes.set_xticks(list(points), map(str, points))
    axes.set_title(f"vj.linear on an {card}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(ncols=2)
    figure.savefig(PLOT)


def main():
    results = json.loads(RESULTS.read_text())
    points, page = read_points(results), PAGE.read_text()
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    turns = f"From 1024 tokens on, each time is the median of {results['turns']} turns."
    for name, text in {
        "setup": f"Measured on an {results['card']} with {versions}.\n{turns}",
        "speedups": speedup_table(points),
        "peers": peer_table(points),
        "sparse": sparse_table(json.loads(SPARSE_RESULTS.read_text())),
        "experts": expert_table(json.loads(EXPERT_RESULTS.read_text())),
    }.items():
        page = re.sub(
            f"(<!-- {name} -->).*?(<!-- end -->)", f"\\1\n\n{text}\n\n\\2", page, flags=re.S
        )
    PAGE.write_text(page)
    plot(points, results["card"])
    print(*(list(shortfalls(points)) or ["Every goal is met."]), sep="\n")


if __name__ == "__main__":
    for rerun in sys.argv[1:]:
        add_rerun(rerun)
    main()
