"""Runs a fixture hang of each cause through hangdoc and its peers: python -m benchmarks.peers FOLDER

What each tool printed is kept in FOLDER, and only the readings that it lacks are taken. It needs root.
"""

import argparse
import json
import statistics
from dataclasses import asdict
from pathlib import Path

from benchmarks.peers.capture import print_captures
from benchmarks.peers.healthy import print_costs
from benchmarks.peers.jobs import install_peers
from benchmarks.peers.scores import lines_to_read, score
from benchmarks.peers.tools import TOOLS, Reading
from tests.support.scenarios import SCENARIOS
from tests.support.scenarios.scenario import Scenario

# The first scenario of each cause, but no look-alike: those were written to mislead.
_FIRST = {each.finding: each for each in reversed(SCENARIOS) if not each.name.startswith("lookalike")}
CHOSEN = sorted(_FIRST.values(), key=lambda each: each.finding)
PARTS = ("hangs", "healthy", "capture")


def reading(tool: str, scenario: Scenario, folder: Path) -> Reading:
    file = folder / f"{scenario.name}.{tool}.json"
    if not file.exists():
        file.write_text(json.dumps(asdict(TOOLS[tool](scenario))))
    return Reading(**json.loads(file.read_text()))


def print_hangs(scenarios: list[Scenario], folder: Path) -> None:
    print("| cause |", " | ".join(TOOLS), "|\n|", " --- |" * (len(TOOLS) + 1))
    for scenario in scenarios:
        scores = [score(tool, scenario, reading(tool, scenario, folder)) for tool in TOOLS]
        cells = [", ".join(name for name, right in asdict(each).items() if right) or "-" for each in scores]
        print(f"| `{scenario.finding}` |", " | ".join(cells), "|", flush=True)
    print("\n| tool | rank | cause | line | seconds | lines to read |\n| --- |", "---: | " * 5)
    for tool in TOOLS:
        readings = [reading(tool, scenario, folder) for scenario in scenarios]
        scores = [asdict(score(tool, *pair)) for pair in zip(scenarios, readings, strict=True)]
        rights = ([each[name] for each in scores if each[name] is not None] for name in ("rank", "cause", "line"))
        spoke = [each for each in readings if each.seconds is not None and each.text.strip()]
        seconds = statistics.median([each.seconds for each in spoke] or [0])
        lines = statistics.median([lines_to_read(each.text) for each in spoke] or [0])
        counts = " | ".join(f"{sum(right)} of {len(right)}" for right in rights)
        print(f"| {tool} | {counts} | {seconds:.1f} | {lines:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=PARTS, help="one part of it")
    parser.add_argument("--cause", action="append", choices=sorted(_FIRST), help="just this one; may be repeated")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    install_peers()
    if options.only in (None, "hangs"):
        print_hangs([each for each in CHOSEN if each.finding in (options.cause or _FIRST)], options.folder)
    if options.only in (None, "healthy"):
        print_costs()
    if options.only in (None, "capture"):
        print_captures()


if __name__ == "__main__":
    main()
