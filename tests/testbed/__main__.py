"""Puts a shell's jobs, and its hangdoc, on the test bed: eval "$(python -m tests.testbed FOLDER)" """

import argparse
import shlex

from tests.testbed import environment

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
for name, value in environment(parser.parse_args().folder).items():
    print(f"export {name}={shlex.quote(value)}")
