"""Constructed from recorded jobs: see tests/support/many.py."""

import pytest
from msgspec.structs import replace

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.errors import CannotLook
from hangdoc.evidence import fileformat
from hangdoc.evidence.hosts import Gap, Reach
from hangdoc.evidence.snapshot import MissingRanks
from hangdoc.evidence.values import Value
from hangdoc.report import markdown, terminal
from hangdoc.supervise.cluster.saved_parts import merged
from tests.support.constructed import SYNCHRONIZE, c10d, job, own, recorded, report_of
from tests.support.many import apart, host_name, with_odd_ranks

ONE_OF_EACH_KIND = [
    "speech", "router", "generate", "head-fsdp2", "head-ddp", "mismatch", "main-metric-ddp", "uneven-nan-ddp",
    "rank-stop-zero3", "rank-cleanup", "rank-nap", "rank-pause", "host-decode", "host-order", "host-fetch",
]  # fmt: skip


def gist(report):
    found = [(each["id"], each["confidence"], each["suspect_ranks"], each["location"]) for each in report["findings"]]
    return report["verdict"], report["step"], found


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_few_ranks_of_each_kind_give_what_all_ranks_give(name, monkeypatch):
    monkeypatch.setattr("hangdoc.diagnose.pipeline.cluster.selection.WHOLE", 8)
    hosts = with_odd_ranks(name, 5, lambda rank: rank == 27)
    through_a_few = hosts.look()
    assert len(through_a_few.ranks) < 24
    ours, full = report_of(through_a_few), report_of(hosts.whole())
    assert gist(ours) == gist(full)
    assert ours["findings"][0]["summary"] == full["findings"][0]["summary"]
    for field in ("ranks", "groups"):
        assert [{**each, "children": []} for each in ours[field]] == [{**each, "children": []} for each in full[field]]


@pytest.mark.parametrize(
    ("is_odd", "named", "pattern"),
    [
        (lambda rank: rank == 2700, "Rank 2700 ", "Rank 2700 runs on gpu00337."),
        (lambda rank: rank // 8 == 300, "Ranks 2400-2407 ", "The suspects are all the ranks of gpu00300."),
        (
            lambda rank: rank % 8 == 3,
            "Ranks 3,11,19,…,3195 (400 ranks) ",
            "The suspects are local rank 3 on every host.",
        ),
        (lambda rank: rank % 100 in (1, 7, 42), "Ranks 1,7,42 and more (96 ranks) ", "Ranks 1,7,42 and more"),
    ],
)
def test_large_job_fits_a_screen_and_names_the_pattern(is_odd, named, pattern):
    hosts = with_odd_ranks("speech", 400, is_odd)
    snapshot = fileformat.decode(fileformat.encode(hosts.look()))
    assert len(hosts.asked_for_evidence) < 60
    report, text = report_of(snapshot), terminal.render(diagnose(snapshot))
    (finding,) = report["findings"]
    assert finding["suspect_ranks"] == list(filter(is_odd, range(3200)))
    assert finding["summary"].startswith(named) and finding["pattern"].startswith(pattern)
    assert (finding["lies_in"], finding["exclude_hosts"]) == ("code", None)
    assert [(each["rank"], each["host"]) for each in report["ranks"]] == [(n, host_name(n // 8)) for n in range(3200)]
    assert "3200 ranks on 400 hosts" in text
    assert len(text.splitlines()) <= 48 and max(map(len, text.splitlines())) <= 130


def test_the_larger_side_stays_the_larger():
    report = report_of(with_odd_ranks("mismatch", 100, lambda rank: rank >= 440).look())
    assert report["findings"][0]["suspect_ranks"] == list(range(440, 800))


def test_snapshot_with_all_the_evidence_of_a_large_job_is_folded_too():
    report = report_of(with_odd_ranks("mismatch", 260, lambda rank: rank == 2070).whole())
    assert (len(report["ranks"]), report["findings"][0]["suspect_ranks"]) == (2080, [2070])
    assert report["notes"][0].startswith("Values are from ")


def test_host_whose_evidence_is_damaged_costs_only_itself():
    hosts = with_odd_ranks("speech", 50, lambda rank: rank == 390)
    hosts.garbles = {host_name(0)}
    report = report_of(hosts.look())
    assert (report["findings"][0]["suspect_ranks"], report["missing_ranks"]) == ([390], list(range(8)))
    assert [(each["host"], each["ranks"]) for each in report["unread_hosts"]] == [(host_name(0), list(range(8)))]


@pytest.mark.parametrize("name", [*ONE_OF_EACH_KIND, "p2p-ring", "rank-crash"])
def test_hosts_saved_apart_merge_whatever_their_clocks_say(name):
    before, after = report_of(recorded(name)), report_of(merged(apart(recorded(name))))
    (verdict, step, found), (merged_verdict, merged_step, merged_found) = gist(before), gist(after)
    assert (verdict, step) == (merged_verdict, merged_step)
    assert [(id, *rest) for id, _, *rest in found] == [(id, *rest) for id, _, *rest in merged_found]
    assert len({rank["host"] for rank in after["ranks"]}) == len(before["ranks"])


def test_only_a_frameworks_own_record_is_certain_across_separate_looks():
    confidences = [
        report_of(merged(apart(recorded(name))))["findings"][0]["confidence"] for name in ("speech", "mismatch")
    ]
    assert confidences == ["high", "medium"]


def test_snapshots_of_different_steps_prove_nothing():
    parts = apart(job([c10d("barrier"), own("main", 1)], [c10d("all_reduce"), own("main", 2)]))
    assert report_of(merged(parts))["verdict"] == "hung"
    for steps, part in zip((5, 90), parts.values(), strict=True):
        for sample in part.ranks[0].samples:
            sample.counters = {"steps": steps}
    report = report_of(merged(parts))
    assert (report["verdict"], report["findings"]) == ("inconclusive", [])


def test_snapshots_of_two_jobs_are_refused():
    one, other, *_ = apart(recorded("speech")).values()
    with pytest.raises(CannotLook, match="different jobs"):
        merged({"a": one, "b": replace(other, world_size=64)})


def test_source_that_differs_between_hosts_is_told_and_costs_the_certainty():
    parts = apart(recorded("speech"))
    last = parts["node1.json"] = fileformat.decode(fileformat.encode(parts["node1.json"]))
    file, source = next((file, each) for file, each in last.sources.items() if each.blocks)
    source.blocks = {line: f"{block}\n" for line, block in source.blocks.items()}
    report = report_of(merged(parts))
    assert f"{file} is not the same on all hosts, which can itself cause a hang." in report["notes"]
    assert report["findings"][0]["confidence"] == "medium"


def waiting_for(*gaps, world=8):
    snapshot = job(*[[SYNCHRONIZE, own("main", 1)]] * 4, cuda=True, seconds=3600)
    for rank in snapshot.ranks:
        rank.host = f"n{rank.rank // 2}"
    missing = [MissingRanks(list(range(4, world)), "out-of-sight")]
    return replace(snapshot, world_size=world, missing=missing, gaps=list(gaps), reach=Reach("ssh", "--hosts n"))


def test_hosts_that_do_not_answer_are_suspects_and_never_a_proof():
    snapshot = waiting_for(Gap("me@n2", "unreachable", "down"), Gap("me@n3", "silent", "mute"))
    report = report_of(snapshot)
    finding = report["findings"][0]
    assert (report["verdict"], finding["id"], finding["confidence"]) == ("waiting", "rank-died", "medium")
    assert (finding["suspect_ranks"], finding["lies_in"], finding["exclude_hosts"]) == ([4, 5, 6, 7], "host", "n[2-3]")
    assert [each["ranks"] for each in report["unread_hosts"]] == [[], []]  # nothing says which had which
    assert "sbatch --exclude='n[2-3]'" in terminal.render(diagnose(snapshot))
    assert "sbatch --exclude='n[2-3]'" in markdown.render(diagnose(snapshot))


@pytest.mark.parametrize(
    "snapshot",
    [
        waiting_for(Gap("n2", "no-hangdoc", "none"), world=6),
        waiting_for(Gap("n2", "refused", "no"), world=6),
        waiting_for(Gap("n2", "unreachable", "down"), world=64),
        waiting_for(Gap("n2", "unreachable", "down"), Gap("n3", "no-hangdoc", "none")),
    ],
)
def test_host_is_not_blamed_for_ranks_that_may_be_elsewhere(snapshot):
    assert [each["id"] for each in report_of(snapshot)["findings"]] == ["unknown"]


def test_name_that_is_no_hosts_never_gets_into_a_command():
    snapshot = waiting_for(Gap("n2; reboot", "unreachable", "down"), world=6)
    assert report_of(snapshot)["findings"][0]["exclude_hosts"] is None
    stopped = merged(apart(recorded("rank-stop-zero3")))
    stopped.reach, stopped.ranks[1].host = Reach("ssh"), "$(reboot)"
    assert "# on $(reboot): kill -CONT" in report_of(stopped)["findings"][0]["fixes"][0]["detail"]


@pytest.mark.parametrize(
    ("reach", "start"),
    [
        (Reach("ssh"), "ssh node1 "),
        (Reach("slurm", "", 7), "srun --jobid=7 --overlap --gres=none -N1 -n1 -w node1 "),
        (Reach("via"), "# on node1: "),
    ],
)
def test_pid_in_a_fix_goes_with_its_host(reach, start):
    snapshot = replace(merged(apart(recorded("rank-stop-zero3"))), reach=reach)
    assert report_of(snapshot)["findings"][0]["fixes"][0]["detail"] == f"{start}kill -CONT {snapshot.ranks[1].pid}"


def test_suspects_that_are_one_process_group():
    snapshot = job(
        *([c10d("barrier" if rank in (1, 2) else "all_reduce"), own("main", rank in (1, 2))] for rank in range(6))
    )
    for rank in snapshot.ranks:
        rank.host = f"n{rank.rank // 2}"
    snapshot.ranks[1].samples[-1].threads[0].locals = {1: {"pair": Value("object", "ProcessGroup", members=[1, 2])}}
    assert report_of(snapshot)["findings"][0]["pattern"].startswith("The suspects are one process group, on n[0-1].")


def test_gpus_that_agree_point_to_the_network():
    snapshot = replace(waiting_for(), world_size=4, missing=[])
    finding = report_of(snapshot)["findings"][0]
    assert (finding["id"], finding["fault"], finding["suspect_hosts"]) == ("transport-stall", "unknown", [])
    assert finding["pattern"] == "The code agrees; suspect the network. No host stands out."
