import pytest

from hangdoc.collect.stacks import pyspy


def failing(monkeypatch, failures):
    remaining = list(failures)

    def run(*_):
        if remaining:
            raise pyspy.SpyFailed(remaining.pop(0))
        return "a dump"

    monkeypatch.setattr(pyspy, "_run", run)
    return remaining


def test_reads_that_catch_a_busy_rank_halfway_are_tried_again(monkeypatch):
    failing(monkeypatch, ["garbled"] * 7 + ["not-python"])
    assert pyspy.dump(0) == "a dump"


@pytest.mark.parametrize("failure", ["refused", "timeout", "unsupported"])
def test_a_refusal_or_a_timeout_is_final(monkeypatch, failure):
    remaining = failing(monkeypatch, [failure, "garbled"])
    with pytest.raises(pyspy.SpyFailed, match=failure):
        pyspy.dump(0)
    assert remaining == ["garbled"]
