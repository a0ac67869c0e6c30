"""Runs the benchmarks that docs/performance.md names, and rewrites its tables and its chart.

    python benchmarks/figures.py [WORD ...]

With words, only the commands that have one of them are run. The machine should be quiet.
"""

import html
import math
import re
import shlex
import subprocess
import sys

from racing import HERE, RACE_COLUMNS

PAGE, CHART = HERE.parent / "docs/performance.md", HERE.parent / "docs/ratios.svg"
_BLOCK = re.compile(r"(<!-- benchmarks/(.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_LABELS, _BARS, _ROW = 560, 330, 22


def measure(command):
    print(f"Running {command}", file=sys.stderr)
    output = subprocess.check_output([sys.executable, *shlex.split(command)], cwd=HERE, text=True)
    return output.rstrip() + "\n"


def ratios(page):
    """Of every race: its job, our side, the peer and the ratio."""
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        heading, _, *rows = (
            [c.strip() for c in line[1:-1].split("|")] for line in table.splitlines()
        )
        if tuple(heading) == RACE_COLUMNS:
            yield from ((job, ours, peer, float(ratio)) for job, _, ours, _, peer, _, ratio in rows)
        elif heading[0] == "Query" and heading[-1] == "Ratio":
            yield from (
                (f"Nexmark {r[0]}", "SQL", "Flink SQL", float(r[-1])) for r in rows if r[-1]
            )


def draw(races):
    """Bars grow from 1, on a logarithmic scale: to the left where the peer wins."""
    low = min([-1, *(math.floor(math.log2(each[-1])) for each in races)])
    high = max([2, *(math.ceil(math.log2(each[-1])) for each in races)])
    height = (len(races) + 2) * _ROW

    def at(ratio):
        return round(_LABELS + (math.log2(ratio) - low) / (high - low) * _BARS)

    parts = [f'<rect width="100%" height="{height}" fill="white"/>']
    for ratio in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{at(ratio)} {_ROW}V{height}" stroke="#ddd"/>')
        parts.append(f'<text x="{at(ratio)}" y="15" text-anchor="middle">{ratio:g}x</text>')
    for number, (job, ours, peer, ratio) in enumerate(races, 2):
        y, (left, right) = number * _ROW, sorted([at(1), at(ratio)])
        label = html.escape(f"{job}: {ours.split(',')[0]}, to {peer.split(',')[0]}")
        colour = "#2a7f62" if ratio >= 1 else "#b5442e"
        parts.append(f'<text x="{_LABELS - 10}" y="{y}" text-anchor="end">{label}</text>')
        parts.append(f'<path d="M{left} {y - 4}H{right}" stroke="{colour}" stroke-width="14"/>')
        parts.append(f'<text x="{right + 5}" y="{y}">{ratio:.1f}</text>')
    size = f'viewBox="0 0 {_LABELS + _BARS + 50} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def refresh(words):
    for start, command, end in _BLOCK.findall(PAGE.read_text()):
        if any(word in command for word in words or [""]):
            block = f"{start}\n{measure(command)}\n{end}"
            old = re.search(f"{re.escape(start)}.*?{end}", page := PAGE.read_text(), re.DOTALL)
            PAGE.write_text(page.replace(old[0], block))
    CHART.write_text(draw(list(ratios(PAGE.read_text()))))


if __name__ == "__main__":
    refresh(sys.argv[1:])
