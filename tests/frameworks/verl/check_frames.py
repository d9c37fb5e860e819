from hangdoc.diagnose.frameworks import verl
from tests.frameworks.frames import installed, unmatched


def test_duties_are_of_real_functions():
    assert unmatched(verl.FRAMEWORK, installed("verl", "verl")) == set()
