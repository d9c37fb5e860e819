from hangdoc.diagnose.frameworks import openrlhf
from tests.frameworks.frames import installed, unmatched


def test_duties_are_of_real_functions():
    assert unmatched(openrlhf.FRAMEWORK, installed("openrlhf", "openrlhf")) == set()
