"""Draws docs/performance.svg and docs/jobs.svg from the tables of docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
SECTIONS = {"GEMM": "cuBLAS", "Attention": "cuDNN"}


def draw(axis, page, title, row):
    """`row` matches a line of the section's table, and gives its label and its figure."""
    section = page.split(f"\n## {title}\n")[1].split("\n## ")[0]
    labels, figures = zip(*re.findall(row, section, re.MULTILINE), strict=True)
    bars = axis.barh(labels, [float(text) for text in figures], color="#3572a5")
    axis.bar_label(bars, figures, padding=3)
    axis.axvline(1, color="black", linewidth=1)
    axis.invert_yaxis()


def main():
    page = (DOCS / "performance.md").read_text()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilec"})
    figure, axes = plt.subplots(1, len(SECTIONS), figsize=(10, 3.6), layout="constrained")
    for axis, (title, rival) in zip(axes, SECTIONS.items(), strict=True):
        draw(axis, page, title, r"^\| (\d[^|]*?) \|.*?\| (\d\.\d{3}) \|")
        axis.set(title=title, xlabel=f"{rival}'s time / tilec's", xlim=(0, 1.45))
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None})

    figure, axis = plt.subplots(figsize=(7, 4.2), layout="constrained")
    draw(axis, page, "Real jobs", r"^\| ([^|]+) \| [\d,.]+ \| (\d\.\d\d) \|")
    axis.set(xlabel="The card's limit / tilec's time", xlim=(0, 1.1))
    figure.savefig(DOCS / "jobs.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
