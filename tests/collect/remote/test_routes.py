import os
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangdoc.collect.remote import failures, framing, names, slurm
from hangdoc.collect.remote.routes import Route
from hangdoc.errors import CannotLook
from hangdoc.evidence.hosts import JobMark, fold_hosts
from hangdoc.supervise.cluster.job_choice import choose
from hangdoc.supervise.cluster.messages import Offer, Offers

TOKENS = ["a" * 16, "b" * 16]


def test_hosts_keep_their_order_and_their_zeros():
    given = ["z,node[08-10] me@r[1-2]-ib", "10.0.0.[1,3],z,fe80::1"]
    hosts = "z node08 node09 node10 me@r1-ib me@r2-ib 10.0.0.1 10.0.0.3 fe80::1"
    assert names.expanded(given, "--hosts") == hosts.split()


@pytest.mark.parametrize(
    "text",
    [
        "-oProxyCommand=x",
        "a;b",
        "$(id)",
        "`id`",
        "a|b",
        "@group",
        "n[1-",
        "n[3-1]",
        "n[a]",
        "n[1;id]",
        "a'b",
        "n*",
        "é",
        "",
    ],
)
def test_what_is_no_host_name_is_refused(text):
    with pytest.raises(CannotLook, match="--hosts"):
        names.expanded([text], "--hosts")


@pytest.mark.parametrize("text", ["n[1-999999999999]", "r[1-1000]n[1-1000]"])
def test_range_is_counted_before_it_is_made(text):
    with pytest.raises(CannotLook, match="more than 100,000"):
        names.expanded([text], "--hosts")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hostfiles(tmp_path, encoding):
    text = "# ours\r\nw-1 slots=8\r\nw-2 slots = 4 max_slots=8  # big\r\n\r\nw-3:8\r\nw-3\r\nw-[4-5]\r\nw-6:2:ifhn=x"
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    assert names.from_file(str(tmp_path / "hosts")) == [f"w-{number}" for number in range(1, 7)]


@pytest.mark.parametrize("job", ["1;id", "$(id)", "-A", "", "1,2", "1 2"])
def test_what_is_no_job_id_is_refused(job):
    with pytest.raises(CannotLook, match="not a job id"):
        slurm.running_job(job)


@given(st.sets(st.builds(str.__add__, st.sampled_from(["n", "r1n", "a-"]), st.text("0189", max_size=3)), min_size=1))
def test_folded_hosts_unfold_to_themselves(hosts):
    assert set(names.expanded([",".join(fold_hosts(hosts))], "")) == hosts


def test_hosts_fold_as_slurm_writes_them():
    assert fold_hosts(["n9", "n10", "n11", "g008", "g010", "g009", "login", "n13"]) == [
        "g[008-010]",
        "login",
        "n[9-11,13]",
    ]


def test_via_gets_plain_words_and_the_host_as_one_argument():
    command = Route(20, via="env 'A B={host}' --").command(["n1"], 0)
    assert command[:3] == ["env", "A B=n1", "--"] and command[-1] == "collect"
    assert shlex.join(command[3:]) == " ".join(command[3:])


def test_messages_survive_noise_a_terminal_and_each_other():
    messages, stream, found = [os.urandom(5000), os.urandom(5000)], framing.Reassembly(), {}
    for token in TOKENS:
        stream.expect(token)
    for pair in zip(*map(framing.lines, TOKENS, messages), strict=True):
        for line in (b"\x1b[0m$ " + pair[0][:-1] + b"\r", b"motd \xff", b"3: " + pair[1]):
            assert len(line) < 1000
            found.update(filter(None, [stream.add(line)]))
    assert found == dict(zip(TOKENS, messages, strict=True))


def test_damaged_and_oversized_messages_are_told_as_such(monkeypatch):
    stream = framing.Reassembly()
    stream.expect(TOKENS[0])
    first, _, *rest = framing.lines(TOKENS[0], os.urandom(5000))
    assert [stream.add(line) for line in (first, *rest)][-1] == (TOKENS[0], None)
    monkeypatch.setattr(framing, "MOST_BYTES", 10_000)
    assert stream.add(*framing.lines(TOKENS[0], bytes(20_000))) == (TOKENS[0], None)


@pytest.mark.parametrize(
    ("status", "line", "reason", "words"),
    [
        (255, "ssh: connect to host n1 port 22: No route to host", "unreachable", "cannot be reached"),
        (255, "me@n1: Permission denied (publickey).", "refused", "refused the login"),
        (255, "ssh: Could not resolve hostname n1: Name or service not known", "failed", "name is not known"),
        (1, "/env/bin/python: No module named hangdoc", "no-hangdoc", "not found"),
        (126, 'exec: "hangdoc": executable file not found in $PATH', "no-hangdoc", "not found"),
        (2, "Error: No such command 'collect'.", "other-version", "older"),
        (
            1,
            'Error from server (NotFound): pods "n1" not found',
            "failed",
            'status 1: Error from server (NotFound): pods "HOST"',
        ),
    ],
)
def test_failure_is_named(status, line, reason, words):
    gap = failures.from_output("n1", status, ["Welcome", line], Route(20, via="env"))
    assert gap.reason == reason and words in gap.detail


def offers(**jobs):
    return {
        host: Offers([Offer(mark, "train.py", [pid], is_a_part) for mark, pid, is_a_part in own])
        for host, own in jobs.items()
    }


def test_job_that_spans_the_hosts_is_meant_and_two_are_listed():
    head, tail, other, small = JobMark(16, "k"), JobMark(16, "k", "a"), JobMark(16, "k", "b"), JobMark(2, "k")
    one = {"n0": [(head, 1, True), (small, 2, False)], "n1": [(tail, 3, True)]}
    assert choose(offers(**one), None, "") == tail
    assert choose(offers(**one), 2, "") == small
    with pytest.raises(CannotLook, match="There are 2 jobs") as refusal:
        choose(offers(**one, n2=[(other, 4, True)]), None, "--hosts X")
    assert "hangdoc dump 4 --hosts X    # train.py, world of 16, on n2" in refusal.value.remedy
    assert choose(offers(**one, n2=[(other, 4, True)]), 4, "") == other
