"""Print and draw results, which map a workload and a contender to its figures."""

import pstats


def verdict(label, value, limit):
    print(f"{label} = {value:.3f}, limit {limit:.3f}: {'met' if value <= limit else 'MISSED'}")


def print_profile(label, profile):
    print(f"\n{label}")
    pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(35)


def table(results, names, field, digits):
    print(f"\n| {field} | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for title, row in results.items():
        values = (row.get(name, {}).get(field) for name in names)
        cells = ("" if value is None else f"{value:.{digits}}" for value in values)
        print(f"| {title} | {' | '.join(cells)} |")


def plot(results, styles, reference, path):
    """`styles` has the label and the colour of each contender that is drawn."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(9, 0.22 * len(results) * len(styles)), 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.9 / len(styles)
    for offset, (name, (label, colour)) in enumerate(styles.items()):
        rows = [(i, row) for i, row in enumerate(results.values()) if name in row]
        heights = [row[name]["ms"] / row[reference]["ms"] for _, row in rows]
        places = [i + (offset + 0.5) * width - 0.45 for i, _ in rows]
        bars = axes.bar(places, heights, 0.93 * width, color=colour, label=label)
        axes.bar_label(bars, fmt=lambda height: f"{height:.{1 + (height < 2)}f}", fontsize=6)
    axes.axhline(1, color="black", linewidth=0.6, linestyle="--")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(bottom=0.5)
    axes.set_xticks(range(len(results)), [title.replace(", ", ",\n") for title in results])
    axes.set_ylabel("time / hand-made graph (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=len(styles), loc="outside upper center", fontsize=9)
    figure.savefig(path, dpi=110)
