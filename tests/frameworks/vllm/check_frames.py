from hangdoc.diagnose.frameworks import trl, vllm
from tests.frameworks.frames import functions_in, installed, unmatched
from tests.support.jobs import ROOT


def test_duties_are_of_real_functions():
    assert unmatched(vllm.FRAMEWORK, installed("vllm", "vllm")) == set()
    assert unmatched(trl.FRAMEWORK, installed("vllm", "trl")) == set()


def test_stand_in_has_only_real_functions():
    own = set(functions_in(ROOT / "fixtures" / "standin_engine" / "site-packages", "vllm"))
    assert own and own <= installed("vllm", "vllm")
