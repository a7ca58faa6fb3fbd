"""The results as Markdown tables and a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from .exports import VARIANTS


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def latency_table(results: dict[str, dict], where: str) -> str:
    rows = []
    for name, result in results.items():
        times = result[where]
        speed_up = times["plain"] / times["finalized"]
        ratio = times["finalized"] / min(times["frozen"], times["by hand"])
        cells = [f"{1000 * times[variant]:.3g}" for variant in VARIANTS]
        rows.append([name, *cells, f"{speed_up:.{1 if speed_up < 100 else 0}f}x", f"{ratio:.2f}"])
    header = [f"{variant.capitalize()} (ms)" for variant in VARIANTS]
    return table(["Workload", *header, "Speed-up", "Finalized / best other"], rows)


def size_table(results: dict[str, dict]) -> str:
    rows = [
        [
            name,
            *(
                f"{result['bytes'][variant] / 1e6:.1f}"
                for variant in ("plain", "by hand", "finalized")
            ),
            *(
                f"{result[key]['finalized'] / result[key]['by hand']:.2f}"
                for key in ("bytes", "start")
            ),
        ]
        for name, result in results.items()
    ]
    sizes = ["Plain (MB)", "By hand (MB)", "Finalized (MB)"]
    return table(["Workload", *sizes, "Size / by hand", "Load and first request / by hand"], rows)


def draw_chart(results: dict[str, dict], path: Path) -> None:
    import matplotlib.pyplot as plt

    colours = ("#c7c7c7", "#8fb3d9", "#44607f", "#e8710a")
    figure, axes = plt.subplots(figsize=(8, 0.6 * len(results) + 1.2), layout="constrained")
    for index, (variant, colour) in enumerate(zip(VARIANTS, colours, strict=True)):
        times = [1000 * result["session"][variant] for result in results.values()]
        positions = [row + 0.2 * (index - 1.5) for row in range(len(results))]
        bars = axes.barh(positions, times, height=0.2, color=colour, label=variant)
        axes.bar_label(bars, fmt="%.3g", fontsize=7, padding=2)
    axes.set_yticks(range(len(results)), list(results))
    axes.set(
        xscale="log", xlabel="Milliseconds per request in a session (log scale, lower is better)"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
