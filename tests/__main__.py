"""Runs every test once, side by side where its markers allow: python -m tests [PYTEST ARGUMENTS]

The rounds never overlap. `light` tests judge by short stall times, which a round of real jobs would starve.
"""

import subprocess
import sys

from pytest import ExitCode

# Which tests, and how many at once. The numbers are for 2 cores.
ROUNDS = {
    "alone or not (light or patient)": 1,
    "light and not (alone or patient)": 5,
    "patient and not alone": 3,
}


def run_round(markers, at_once, arguments):
    workers = ["--numprocesses", str(at_once), "--dist", "worksteal"] if at_once > 1 else []
    return subprocess.run([sys.executable, "-m", "pytest", "-m", markers, *workers, *arguments]).returncode


def main(arguments):
    statuses = {markers: run_round(markers, at_once, arguments) for markers, at_once in ROUNDS.items()}
    ran = {markers: status for markers, status in statuses.items() if status != ExitCode.NO_TESTS_COLLECTED}
    for markers, status in ran.items():
        print(f"{'FAILED' if status else 'passed'}: -m '{markers}'")
    return next((status for status in ran.values() if status), ExitCode.OK if ran else ExitCode.NO_TESTS_COLLECTED)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
