"""Runs the tests, side by side where their markers allow: python -m tests [--all] [PYTEST ARGUMENTS]

The rounds never overlap. `light` tests judge by short stall times, which a round of real jobs would starve.
"""

import subprocess
import sys
import time

from pytest import ExitCode

# Which tests, and how many at once. The numbers are for 2 cores.
ROUNDS = {
    "not live": 2,
    "live and (alone or not (light or patient))": 1,
    "live and light and not (alone or patient)": 6,
    "live and patient and not alone": 4,
}


def run_round(markers, at_once, arguments):
    workers = ["--numprocesses", str(at_once), "--dist", "worksteal"] if at_once > 1 else []
    began = time.monotonic()
    status = subprocess.run([sys.executable, "-m", "pytest", "-m", markers, *workers, *arguments]).returncode
    return status, f"{'FAILED' if status else 'passed'} in {time.monotonic() - began:.0f} s: -m '{markers}'"


def main(arguments):
    usual = "" if "--all" in arguments else " and not exhaustive"
    arguments = [each for each in arguments if each != "--all"]
    rounds = [run_round(markers + usual, at_once, arguments) for markers, at_once in ROUNDS.items()]
    ran = [(status, line) for status, line in rounds if status != ExitCode.NO_TESTS_COLLECTED]
    for _, line in ran:
        print(line)
    if usual:
        print("The tests marked `exhaustive` were left out. --all runs them too.")
    return next((status for status, _ in ran if status), ExitCode.OK if ran else ExitCode.NO_TESTS_COLLECTED)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
