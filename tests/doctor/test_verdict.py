"""What the probe concludes from constructed attempts, and what it shows of an error."""

import pytest

from hangdoc.doctor.probe import detours, errors
from hangdoc.doctor.probe.attempt import Attempt
from hangdoc.doctor.probe.verdict import judge
from hangdoc.doctor.settings import Settings

PEER_TO_PEER_OFF, SHARED_MEMORY_OFF, *_ = detours.worth_trying("nccl", Settings({}))


def attempt(outcome, *transports, **more):
    return Attempt("so", {}, outcome, transports=list(transports), **more)


@pytest.mark.parametrize(
    ("attempts", "detour", "expected"),
    [
        ([attempt("hangs", "P2P"), attempt("works")], PEER_TO_PEER_OFF, ("fail", ["peer-to-peer"])),
        ([attempt("hangs", "SHM"), attempt("works")], PEER_TO_PEER_OFF, ("fail", [])),
        ([attempt("error", "P2P"), attempt("error"), attempt("works")], SHARED_MEMORY_OFF, ("fail", ["shared-memory"])),
        ([attempt("hangs", "P2P"), attempt("works", longest_wait_seconds=25)], PEER_TO_PEER_OFF, ("unknown", [])),
        ([attempt("hangs", "P2P", unkillable=[7])], None, ("fail", [])),
        ([attempt("not-started")], None, ("unknown", [])),
    ],
)
def test_a_transport_is_blamed_only_if_nothing_else_explains_it(attempts, detour, expected):
    check, broken = judge(attempts, detour, 30, "")
    assert (check.status, broken) == expected


def test_what_is_already_off_is_not_tried_again():
    names = [each.name for each in detours.worth_trying("nccl", Settings({"NCCL_P2P_DISABLE": "1"}))]
    assert names == ["shared memory off", "loopback only"]


def test_error_shows_the_words_of_nccl_and_no_variable():
    said = "NCCL error in: NCCLUtils.hpp\nncclSystemError\nLast error:\nno /dev/shm for s3cr3t at db://me:hunter22@db"
    given = {"HF_TOKEN": "s3cr3t", "WHERE": "db://me:hunter22@db", "TMPDIR": "/dev/shm"}
    assert errors.shown(said, given) == "no /dev/shm for … at …"
