"""What is left to `python -m tests --all` takes no signature or framework out of the usual run."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import exhaustive
from tests.support.scenarios import BY_NAME

# These scripts have a framework of their own: pipeline stages, DeepSpeed's pipeline engine, and a mesh.
FRAMEWORK = re.compile(r"--(?:strategy|host) \w+|^(?:staged|staged_engine|sliced)\.py")


def covered(scenarios):
    return {word for each in scenarios for word in (each.finding, *FRAMEWORK.findall(each.command))}


def test_every_signature_and_framework_has_a_usual_scenario():
    usual = exhaustive.USUAL_SCENARIOS | exhaustive.USUAL_ON_NCCL
    assert covered(BY_NAME[name] for name in usual) == covered(BY_NAME.values())


def test_an_entry_whose_test_is_gone_is_an_error():
    folder, (module, names) = Path(__file__).parent, next(iter(exhaustive.TESTS.items()))
    renamed = SimpleNamespace(path=folder / module, name="test_renamed", originalname="test_renamed")
    with pytest.raises(pytest.UsageError, match=re.escape(names[0])):
        exhaustive.mark([renamed], folder, modules_are_whole=True)
