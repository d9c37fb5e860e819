"""Constructed /proc entries, in each runtime's shape. Real namespaces are in test_namespaces.py."""

import os
import re
import shutil
import sys

import pytest

from hangdoc.collect.container import entrance, identity
from hangdoc.collect.discovery import access
from hangdoc.collect.discovery.restart_line import Origin
from hangdoc.collect.stacks import pyspy
from hangdoc.collect.system import procfs

JOB, MASTER = 4121, 4100
ID, OTHER_ID = "3f2a9c41d7b0" + "e" * 52, "b" * 64
POD = "8a6f1c2e-4b3d-4e5f-9a8b-7c6d5e4f3a2b"
POD_CGROUP = f"0::/kubepods.slice/kubepods-burstable-pod{POD.replace('-', '_')}.slice/cri-containerd-{ID}.scope"
POD_MOUNTS = {
    "/etc/hostname": f"/var/lib/docker/containers/{OTHER_ID}/hostname",
    "/etc/hosts": f"/var/lib/kubelet/pods/{POD}/etc-hosts",
    "/dev/termination-log": f"/var/lib/kubelet/pods/{POD}/containers/trainer/5f2c9e1a",
}


@pytest.fixture
def ways_in(monkeypatch, tmp_path):
    def ways(cgroup="0::/", mounts=None, yama=False, inside=False, title="bash", on_path=True, **entries):
        rows = {"/": "/", **(mounts or {})}.items()
        mountinfo = "".join(f"9 8 0:50 {source} {point} rw - overlay overlay rw\n" for point, source in rows)
        numbers = "7" if inside else f"{JOB} 7"
        job = {"cgroup": cgroup, "mountinfo": mountinfo, "cmdline": "/opt/conda/bin/python\0train.py\0"}
        job |= {"status": f"Uid: 1000 1000\nGid: 100 100\nNSpid: {numbers}", **entries}
        job["stat"] = f"{JOB} (python) S {MASTER}" + " 0" * 50
        ours = {"mountinfo": mountinfo if inside else "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"}
        known = {JOB: job, MASTER: {"cmdline": title, "stat": f"{MASTER} (starter) S 0" + " 0" * 50}}
        monkeypatch.setattr(procfs, "read", lambda pid, entry: known.get(pid, ours).get(entry))
        monkeypatch.setattr(os, "geteuid", lambda: 1000 if inside else 1001)
        monkeypatch.setattr(os, "getegid", lambda: 100)
        monkeypatch.setattr(shutil, "which", lambda name: name if on_path else None)
        monkeypatch.setattr(entrance, "_POD_LOGS", str(tmp_path))
        monkeypatch.setattr(entrance, "_NAMESPACE_FILE", str(tmp_path / "namespace"))
        return "\n".join(entrance.ways_in(JOB, yama, "hangdoc dump"))

    return ways


@pytest.mark.parametrize(
    ("shown", "entering"),
    [
        ({"cgroup": f"0::/system.slice/docker-{ID}.scope"}, "docker exec -i -u 1000:100 3f2a9c41d7b0"),
        ({"cgroup": f"4:memory:/docker/{ID}", "yama": True}, "docker exec -i --privileged -u 0 3f2a9c41d7b0"),
        (
            {"cgroup": f"0::/machine.slice/libpod-{ID}.scope", "uid_map": "0 1000 1\n1 100000 65536\n"},
            "sudo podman exec -i -u 0:100 3f2a9c41d7b0",
        ),
        (
            {"cgroup": f"0::/user.slice/user-1001.slice/user@1001.service/libpod-{ID}.scope"},
            "podman exec -i -u 1000:100 3f2a9c41d7b0",
        ),
        (
            {"mounts": {"/etc/hostname": f"/data/docker/containers/{ID}/hostname"}, "inside": True},
            "docker exec -i --privileged -u 0 3f2a9c41d7b0",
        ),
        ({"mounts": {"/": "/user-1000/pyxis_77.0"}}, f"sudo -u '#1000' enroot exec {JOB}"),
        ({"cgroup": POD_CGROUP, "mounts": {"/.lock": "/data/nemo/.lock"}}, f"sudo -u '#1000' enroot exec {JOB}"),
        (
            {"mounts": {"/.singularity.d/libs": "/libs"}, "title": "Apptainer instance: ada [llama]\0"},
            "sudo -u '#1000' apptainer exec instance://llama",
        ),
        (
            {"environ": "SINGULARITY_CONTAINER=/a.sif\0SINGULARITY_INSTANCE=llama\0"},
            "sudo -u '#1000' singularity exec instance://llama",
        ),
    ],
)
def test_the_line_for_each_runtime(ways_in, shown, entering):
    line = f"  hangdoc portable - | {entering} /opt/conda/bin/python -I -S - 7 --all-ranks | hangdoc analyze -"
    assert ways_in(**shown).splitlines()[-1] == line


def test_a_pod_is_named_by_its_logs_or_else_found_by_its_uid(ways_in, tmp_path):
    assert f'-A -o jsonpath=\'{{range .items[?(@.metadata.uid=="{POD}")]}}' in ways_in(POD_CGROUP)
    (tmp_path / "namespace").write_text("vision")
    from_inside = ways_in(mounts=POD_MOUNTS, inside=True)
    assert "kubectl debug $(kubectl get pods -n vision " in from_inside and "-c trainer" not in from_inside
    (tmp_path / f"vision_llava-worker-0_{POD}").mkdir()
    told = ways_in(POD_CGROUP, POD_MOUNTS)
    assert "kubectl exec -i -n vision llava-worker-0 -c trainer -- /opt/conda/bin/python -I -S - 7 " in told
    debugger = re.search(r"kubectl debug -n vision llava-worker-0 --target=trainer -c (\S+) --profile=general", told)
    assert f"-c {debugger[1]} -- python3 -I -S - 7 " in told and "docker" not in told
    assert ways_in(POD_CGROUP, POD_MOUNTS) == told  # or each rank would have a remedy of its own


def test_under_yama_no_line_is_offered_that_would_be_refused(ways_in):
    enroot = {"mounts": {"/": "/user-1000/pyxis_77.0"}, "yama": True}
    assert ways_in(**enroot, uid_map="1000 1000 1\n").endswith("from here:\n  sudo -u '#1000' hangdoc dump")
    assert ways_in(**enroot).endswith("Yama refuses inside too.")
    assert f"enroot exec {JOB} " in ways_in(**enroot, uid_map="0 1000 1\n")


def test_the_line_runs_where_hangdoc_is_not_on_the_path(ways_in):
    assert ways_in(f"0::/docker/{ID}", on_path=False).endswith(f"| {sys.executable} -m hangdoc analyze -")


def test_ranks_without_a_launcher_inside_share_one_line(monkeypatch):
    monkeypatch.setattr(procfs, "root_mount", lambda pid: "the host's" if pid == 1 else "the image's")
    monkeypatch.setattr(access, "_first_refused", {})
    ranks, srun = [os.getpid(), os.getppid()], Origin("srun", 1, False, is_a_launcher=True)
    assert [access._in_the_container(rank, srun) for rank in ranks] == [ranks[0]] * 2


def test_our_files_do_not_pass_for_those_of_a_container_that_is_closed_to_us(ways_in, monkeypatch):
    monkeypatch.setattr(procfs, "is_closed", lambda pid: True)
    monkeypatch.setattr(procfs, "link", lambda pid, entry: None)
    ways_in(inside=True)
    assert procfs.reach(JOB, "/srv/train.py") == "/srv/train.py"
    ways_in()
    assert procfs.reach(JOB, "/srv/train.py") == f"/proc/{JOB}/root/srv/train.py"


def test_no_line_is_made_up(ways_in):
    assert ways_in("0::/system.slice/docker.service") == ""
    assert ways_in(mounts={"/var/lib/x": f"/var/lib/docker/containers/{ID}/hostname"}) == ""
    assert "would start another container" in ways_in(environ="APPTAINER_CONTAINER=/a.sif\0")


def test_the_jobs_text_does_not_enter_a_command(ways_in):
    assert "python3 -I" in ways_in(f"0::/docker/{ID}", cmdline="/x; reboot; /python\0")
    assert "reboot" not in ways_in(environ="APPTAINER_CONTAINER=a\0APPTAINER_INSTANCE=a;reboot\0")


def test_a_rank_with_other_pids_is_not_paused_in_vain(ways_in, monkeypatch):
    ways_in()
    monkeypatch.setattr(pyspy, "executable", lambda: pytest.fail("py-spy was run"))
    with pytest.raises(pyspy.SpyFailed):
        pyspy.dump_native(JOB)


def test_a_process_beside_us_is_in_no_container():
    assert not identity.is_apart(os.getppid())


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/absolute/train.py", "/data/code/train.py"),
        ("/absolute/../x.py", "/data/x.py"),
        ("/data/relative/train.py", "/data/code/train.py"),
        ("/data/escape/etc/passwd", "/etc/passwd"),
        ("train.py", "/data/code/train.py"),
        ("/loop/train.py", "/dev/null/loop"),
    ],
)
@pytest.mark.parametrize("jail", ["", "/srv/jail"])
def test_links_are_followed_within_the_jobs_root(monkeypatch, tmp_path, path, meant, jail):
    (tmp_path / "data" / "code").mkdir(parents=True)
    links = {"absolute": "/data/code", "data/relative": "code", "data/escape": "../../../..", "loop": "/loop"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    monkeypatch.setattr(procfs, "through", lambda pid, entry: str(tmp_path))
    shown = {"cwd": f"{jail}/absolute", "root": jail or "/"}
    monkeypatch.setattr(procfs, "link", lambda pid, entry: shown.get(entry, f"mnt:[{jail or pid}]"))
    assert procfs.reach(-1, path) == f"{tmp_path}{meant}"
