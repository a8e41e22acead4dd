from matplotlib.figure import Figure

from benchmarks.report import OUTPUT_DIRECTORY, format_size

TITLES = {"shm": "Shared memory", "tcp": "TCP on loopback"}


def plot_ratios(rows):
    """Plot each library's time relative to allrail's, with its best settings at each size."""
    chart = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (transport, title) in zip(
        chart.subplots(1, 2, sharey=True), TITLES.items(), strict=True
    ):
        lines = {}
        for row in (row for row in rows if row["transport"] == transport):
            line = lines.setdefault(row["peer"], {})
            line[row["size"]] = min(row["ratio"], line.get(row["size"], row["ratio"]))
        for library, line in lines.items():
            axes.loglog(list(line), list(line.values()), marker="o", markersize=4, label=library)
        axes.axhline(1, color="black", label="allrail")
        ticks = [256 << shift for shift in range(0, 19, 6)]
        axes.set_xticks(ticks, map(format_size, ticks))
        axes.set_yticks(y_ticks := [1, 2, 3, 5, 10, 30, 100], map(str, y_ticks))
        axes.minorticks_off()
        axes.set(title=title, ylim=(0.8, 100))
        axes.grid(alpha=0.3)
    chart.axes[0].set_ylabel("Time, as a multiple of allrail's")
    chart.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    chart.suptitle("fp32 all-reduce from Python: two ranks on two cores")
    chart.savefig(OUTPUT_DIRECTORY / "peers.png", dpi=110)
