"""Draws docs/performance.svg from the tables of docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
SECTIONS = {"GEMM": "cuBLAS", "Attention": "cuDNN"}


def ratios(page, title):
    """The rows of a section's table whose first cell is a shape: that cell, and the first ratio."""
    section = page.split(f"\n## {title}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| (\d[^|]*?) \|.*?\| (\d\.\d{3}) \|", section, re.MULTILINE)


def main():
    page = (DOCS / "performance.md").read_text()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilec"})
    figure, axes = plt.subplots(1, len(SECTIONS), figsize=(10, 3.6), layout="constrained")
    for axis, (title, rival) in zip(axes, SECTIONS.items(), strict=True):
        shapes, figures = zip(*ratios(page, title), strict=True)
        bars = axis.barh(shapes, [float(text) for text in figures], color="#3572a5")
        axis.bar_label(bars, figures, padding=3)
        axis.axvline(1, color="black", linewidth=1)
        axis.set(title=title, xlabel=f"{rival}'s time / tilec's", xlim=(0, 1.45))
        axis.invert_yaxis()
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
