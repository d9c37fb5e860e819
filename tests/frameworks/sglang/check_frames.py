from hangdoc.diagnose.frameworks import sglang
from tests.frameworks.frames import installed, unmatched


def test_duties_are_of_real_functions():
    assert unmatched(sglang.FRAMEWORK, installed("sglang", "sglang")) == set()
