"""Compares the frames that hangdoc knows of a framework with that framework's source, whether or not they can run."""

import re
from functools import cache

from tests.frameworks.environments import environment


def functions_in(folder, package):
    """Each with its file, from the top of the package."""
    for file in (folder / package).rglob("*.py"):
        if b"def " in (source := file.read_bytes()):
            for name in re.findall(rb"^\s*(?:async )?def (\w+)", source, re.MULTILINE):
                yield str(file.relative_to(folder)), name.decode()


@cache
def installed(name, package):
    (folder,) = environment(name).parent.glob("lib/python*/site-packages")
    return set(functions_in(folder, package))


def unmatched(framework, functions):
    """The duties that no function has. Each of a row's alternatives counts by itself."""
    rows = [(file, each) for file, names, _ in framework.duties for each in re.split(r"\|(?![^(]*\))", names)]
    return {
        name
        for file, name in rows
        if not any(re.fullmatch(name, function) and re.search(file, path) for path, function in functions)
    }
