"""Recorded snapshots, with a container added to each rank."""

import re

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence import fileformat
from hangdoc.evidence.container import Container
from hangdoc.evidence.hosts import Reach
from hangdoc.evidence.ray import RayGroup, RayView
from hangdoc.report import containers, terminal
from tests.support.jobs import SNAPSHOTS

ID = "3f2a9c41d7b0"


def contained(recording, runtime="docker", name=ID, inside=False):
    snapshot = fileformat.decode((SNAPSHOTS / f"{recording}.json").read_bytes())
    for rank in snapshot.ranks:
        rank.container = Container(runtime, name, rank.pid if inside else rank.rank + 7, inside)
        rank.versions = {"torch": "2.4.0"}
    return snapshot


def lines_with(word, snapshot):
    return [line.strip() for line in terminal.render(diagnose(snapshot)).splitlines() if word in line]


@pytest.mark.parametrize(
    ("shown", "start"),
    [
        ({}, "kill -CONT "),
        ({"inside": True}, f"docker exec -u 0 {ID} sh -c 'kill -CONT "),
        ({"inside": True, "runtime": "kubernetes"}, "# in the job's container: kill -CONT "),
        ({"inside": True, "name": "a; reboot"}, "# in the job's container: kill -CONT "),
    ],
)
def test_a_pid_is_signalled_where_it_means_the_rank(shown, start):
    (line,) = lines_with("kill -CONT", contained("rank-stop-fsdp", **shown))
    assert line.startswith(start)


@pytest.mark.parametrize(
    ("recording", "instead"),
    [("host-convert", "hangdoc watch PID_ON_THE_HOST"), ("host-baton-zero3", "take another snapshot")],
)
def test_a_containers_pid_is_not_given_to_hangdoc_on_the_host(recording, instead):
    told = terminal.render(diagnose(contained(recording, inside=True)))
    assert instead in told and not re.search(r"hangdoc (watch|dump) \d", told)


@pytest.mark.parametrize(("inside", "start"), [(False, "hangdoc dump"), (True, "give the one file")])
def test_another_ray_group_is_looked_at_where_its_pid_holds(inside, start):
    snapshot = contained("host-convert", inside=inside)
    snapshot.ray = RayView(driver_pid=5, other_groups=[RayGroup(pid=77, size=2, idle=False)])
    assert lines_with(f"{start} 77 --all-ranks", snapshot)


def test_a_containers_path_is_not_deleted_on_the_host():
    (line,) = lines_with("rm /", contained("host-baton-zero3"))
    assert line.startswith(f"docker exec -u 0 {ID} sh -c 'rm /")


@pytest.mark.parametrize(
    ("inside", "file_system", "confidence"),
    [(False, "ext4", "high"), (True, "overlay", "high"), (True, "ext4", "medium")],
)
def test_from_inside_a_lock_on_a_volume_may_have_a_holder_out_of_sight(inside, file_system, confidence):
    snapshot = contained("host-baton-zero3", inside=inside)
    for process in (process for rank in snapshot.ranks if rank.host_waits for process in rank.host_waits.processes):
        for lock in filter(None, (thread.lock_file for thread in process.threads)):
            lock.file_system = file_system
    finding = diagnose(snapshot).findings[0]
    assert (finding.id, finding.confidence) == ("stale-lock", confidence)


@pytest.mark.parametrize("inside", [False, True])
def test_for_native_frames_the_host_is_sent_inside(inside):
    snapshot = contained("head-ddp", inside=inside)
    for thread in (thread for rank in snapshot.ranks for sample in rank.samples for thread in sample.threads):
        thread.native = []
    assert diagnose(snapshot).verdict == "waiting"
    assert bool(lines_with("hangdoc portable", snapshot)) != inside


def test_of_many_containers_only_the_differences_are_told():
    snapshot = contained("rank-stop-fsdp")
    snapshot.reach = Reach("ssh")
    for rank in snapshot.ranks:
        rank.host, rank.container.name = f"gpu{rank.rank}", f"{rank.rank:012}"
    where, pids = containers.sentences(diagnose(snapshot))
    assert where.startswith("The job runs in Docker containers, with Python 3.") and "(7) on gpu0" in pids
    snapshot.ranks[0].versions = {"torch": "2.5.1"}
    (odd,) = [line for line in containers.sentences(diagnose(snapshot)) if "2.5.1" in line]
    assert odd.startswith("For rank 0, it runs in the Docker container 000000000000, ")
