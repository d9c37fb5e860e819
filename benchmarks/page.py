"""What the HTML report costs: to write, and to open and use in Chromium. The jobs are copies of a recorded job's ranks.

Times are medians of 3. Those of `analyze` are CPU time. The others last until the result is drawn, in a headless
browser without a GPU that is already running. These jobs have two stacks; the page grows with their number, up to the
52 that it draws.

Run from the top of the checkout: python -m benchmarks.page
"""

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from hangdoc.evidence import fileformat
from tests.support.browser import browser
from tests.support.jobs import HANGDOC
from tests.support.many import with_odd_ranks

RUNS, EACH = 3, 8
JOBS = {
    "10,000 ranks, one odd": (10_000, lambda rank: rank == 7777),
    "10,000 ranks, a third odd, scattered": (10_000, lambda rank: rank * rank % 1009 % 3 == 0),
    "100,000 ranks, one odd": (100_000, lambda rank: rank == 7777),
}
# The second frame begins once the first is drawn.
DRAWN = "await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
FIND = "find.value = '201'; find.dispatchEvent(new Event('input'))"
OPEN_ALL = "document.querySelectorAll('.tree details').forEach(each => each.open = true)"


def analyze(saved: Path, *options: object) -> float:
    """Seconds of CPU time."""
    before = os.times()
    done = subprocess.run(list(map(str, [*HANGDOC, "analyze", saved, *options])), capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def in_the_browser(chromium, page: Path) -> list[float]:
    """Milliseconds until it is drawn, until the first search is answered, and until every frame is open."""

    def until_drawn(action: str, since: str = "performance.now()") -> float:
        start = f"const find = document.getElementById('find'), began = {since}"
        return chromium.value(f"(async () => {{ {start}; {action}; {DRAWN}; return performance.now() - began }})()")

    chromium.open(page)
    times = [until_drawn("", since="0"), until_drawn(FIND), until_drawn(OPEN_ALL)]
    assert "rank 201" in chromium.texts("#found")[0] and not chromium.complaints
    return times


def main() -> None:
    print(
        "| job | `analyze` | with the page | size | opens | finds a rank | opens every frame |\n" + "| --- " * 7 + "|"
    )
    with tempfile.TemporaryDirectory() as folder, browser(folder) as chromium:
        saved, page = Path(folder, "saved.json"), Path(folder, "hang.html")
        for name, (ranks, is_odd) in JOBS.items():
            saved.write_bytes(fileformat.encode(with_odd_ranks("speech", ranks // EACH, is_odd).look()))
            pairs = [(analyze(saved), analyze(saved, "--report", page)) for _ in range(RUNS)]
            uses = [in_the_browser(chromium, page) for _ in range(RUNS)]
            cells = [f"{statistics.median(each):.1f} s" for each in zip(*pairs, strict=True)]
            cells.append(f"{page.stat().st_size / 1e6:.2f} MB")
            cells += [f"{statistics.median(each):.0f} ms" for each in zip(*uses, strict=True)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
