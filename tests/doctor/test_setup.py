"""Limits, the network, variables and locks. tests/doctor/test_command.py has real interfaces, mounts and limits."""

import os
import resource
import socket
from types import SimpleNamespace

import pytest

from hangdoc.collect.local_waits import channels, openers
from hangdoc.collect.system import procfs
from hangdoc.doctor import interfaces, python, run
from hangdoc.doctor.checks import build_locks, limits, network, variables
from hangdoc.doctor.interfaces import Interface, address
from tests.support.sysfs import build, machine

MB = 2**20
LOOPBACK, ETHERNET, DOCKER = "lo=127.0.0.1", "eth1=10.0.0.5", "docker0=172.17.0.1"
BRIDGE = "br-0123456789ab=172.18.0.1"
TWO_HOSTS = {"SLURM_JOB_NUM_NODES": "2"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    build(root := tmp_path_factory.mktemp("server"), "switched-server")
    (root / "dev/shm").mkdir()
    return root


def with_interfaces(monkeypatch, *entries):
    found = [Interface(name, address(text)) for name, text in (entry.split("=") for entry in entries)]
    monkeypatch.setattr(interfaces, "running", lambda: found)
    return found


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("", "ib0"),
        ("eth1", "eth1 eth10"),
        ("=eth1", "eth1"),
        ("^lo,eth,ib", "docker0"),
        ("^=eth1,lo", "docker0 eth10 ib0"),
        ("ens", ""),
    ],
)
def test_choice_of_nccl(monkeypatch, tmp_path, wanted, expected):
    here = with_interfaces(monkeypatch, LOOPBACK, DOCKER, ETHERNET, "eth10=10.1.0.5", "ib0=10.2.0.5", "eth1=fe80::1")
    chosen = interfaces.of_nccl(here, machine(tmp_path, NCCL_SOCKET_IFNAME=wanted).settings)
    assert " ".join(each.name for each in chosen) == expected


@pytest.mark.parametrize(
    ("here", "given", "expected"),
    [
        ([DOCKER, ETHERNET], {}, "ok"),
        ([DOCKER], {}, "warn"),
        ([], TWO_HOSTS, "fail"),
        ([BRIDGE, ETHERNET], {}, "warn"),
        ([ETHERNET, BRIDGE], {}, "ok"),
        ([ETHERNET, BRIDGE], TWO_HOSTS, "warn"),
        (["br-ex=10.0.0.5"], TWO_HOSTS, "ok"),
        ([ETHERNET, "ib0=fe80::1"], {}, "warn"),
        ([ETHERNET, "ib0=fe80::1"], {"NCCL_SOCKET_FAMILY": "AF_INET"}, "ok"),
        ([ETHERNET], {"NCCL_SOCKET_IFNAME": "^docker"}, "warn"),
        ([ETHERNET], {"NCCL_SOCKET_IFNAME": "eth0"}, "fail"),
        ([ETHERNET], {"GLOO_SOCKET_IFNAME": "eth"}, "fail"),
        ([ETHERNET], {"GLOO_SOCKET_IFNAME": "eth1"}, "ok"),
    ],
)
def test_interface(monkeypatch, tmp_path, here, given, expected):
    with_interfaces(monkeypatch, LOOPBACK, *here)
    assert network.interface(machine(tmp_path, **given)).status == expected


@pytest.mark.parametrize(
    ("answers", "given", "expected"),
    [
        (["10.0.0.5"], TWO_HOSTS, "ok"),
        (["10.9.9.9", "10.0.0.5"], TWO_HOSTS, "ok"),
        (["127.0.1.1"], {}, "ok"),
        (["127.0.1.1", "10.0.0.5"], TWO_HOSTS, "warn"),
        (["127.0.1.1"], {**TWO_HOSTS, "GLOO_SOCKET_IFNAME": "eth1"}, "ok"),
        (["172.17.0.1"], TWO_HOSTS, "warn"),
        (["10.9.9.9"], {}, "warn"),
        ([], {}, "warn"),
        ([], TWO_HOSTS, "fail"),
    ],
)
def test_host_name(monkeypatch, tmp_path, answers, given, expected):
    def look_up(*_, **__):
        if not answers:
            raise socket.gaierror
        return [(0, 0, 0, "", (each, 0)) for each in answers]

    with_interfaces(monkeypatch, LOOPBACK, DOCKER, ETHERNET)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert network.host_name(machine(tmp_path, **given)).status == expected


@pytest.mark.parametrize(
    ("total", "free", "link", "expected"),
    [(64, 64, "pcie", "fail"), (64, 64, None, "warn"), (1024, 900, "pcie", "ok"), (10**5, 0, None, "fail")],
)
def test_shared_memory(monkeypatch, server, total, free, link, expected):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_frsize=MB, f_blocks=total, f_bavail=free))
    assert limits.shared_memory(machine(server, link)).status == expected


@pytest.mark.parametrize(
    ("check", "limit", "given", "expected"),
    [
        (limits.locked_memory, (8 * MB, 8 * MB), {}, "warn"),
        (limits.locked_memory, (8 * MB, 8 * MB), TWO_HOSTS, "fail"),
        (limits.locked_memory, (8 * MB, 8 * MB), {"NCCL_IB_DISABLE": "1"}, "n/a"),
        (limits.locked_memory, (resource.RLIM_INFINITY,) * 2, TWO_HOSTS, "ok"),
        (limits.open_files, (1024, 524288), {}, "ok"),
        (limits.open_files, (1024, 1024), {}, "warn"),
        (limits.open_files, (128, 524288), {}, "fail"),
    ],
)
def test_limits(monkeypatch, server, check, limit, given, expected):
    monkeypatch.setattr(resource, "getrlimit", lambda _: limit)
    monkeypatch.setattr(procfs, "status", lambda _: {"CapEff": "0"})
    assert check(machine(server, **given)).status == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("NCCL_DEBUG=INFO NCCL_P2P_DISABLE=0 NCCL_IB_TIMEOUT=22 DEEPSPEED_TIMEOUT=60 NCCL_P2P_LEVEL=NVL", "ok"),
        ("NCCL_ASYNC_ERROR_HANDLING=0", "warn"),
        ("NCCL_ASYNC_ERROR_HANDLING=0 TORCH_NCCL_ASYNC_ERROR_HANDLING=1", "ok"),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING=0 TORCH_NCCL_BLOCKING_WAIT=1", "ok"),
        ("TORCH_NCCL_ENABLE_MONITORING=False", "warn"),
        ("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=999999", "warn"),
        ("TORCH_FR_BUFFER_SIZE=0", "warn"),
        ("DEEPSPEED_TIMEOUT=1800", "warn"),
        ("DEEPSPEED_TIMEOUT=30m", "fail"),
        ("NCCL_IB_TIMEOUT=0", "warn"),
        ("NCCL_P2P_DISABLE=True", "warn"),
        ("NCCL_P2P_LEVEL=nvl", "warn"),
        ("NCCL_P2P_LEVEL=SYS", "warn"),
        ("NCCL_NET=IB NCCL_IB_DISABLE=1", "fail"),
        ("CUDA_LAUNCH_BLOCKING=1", "warn"),
    ],
)
def test_variables(server, given, expected):
    assert variables.check(machine(server, **dict(pair.split("=") for pair in given.split()))).status == expected


@pytest.mark.parametrize(
    ("release", "given", "expected"),
    [
        ("2.10.0+cu128", {}, "warn"),
        ("2.10.0+cu128", {"link": None}, "ok"),
        ("2.11.0", {}, "ok"),
        ("2.8.0", {"TORCH_FR_BUFFER_SIZE": "2000"}, "ok"),
        ("2.7.1", {"TORCH_FR_BUFFER_SIZE": "2000"}, "warn"),
        ("2.4.0a0+git1", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}, "ok"),
    ],
)
def test_flight_recorder_is_off_by_default_in_older_torch(monkeypatch, server, tmp_path, release, given, expected):
    (tmp_path / "version.py").write_text(f"__all__ = ['__version__']\n__version__ = '{release}'\n")
    monkeypatch.setattr(python, "find", lambda *_: python.Python("python", tmp_path))
    found = variables.check(machine(server, **given))
    assert (found.status, "TRACE_BUFFER_SIZE=2000" in repr(found.remedies)) == (expected, expected == "warn")


def test_files_of_nccl_give_what_the_environment_lacks(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nccl.conf").write_text("NCCL_IB_TIMEOUT=20\nNCCL_SHM_DISABLE=yes\n")
    (tmp_path / ".nccl.conf").write_text("#NCCL_IB_TIMEOUT=9\nNCCL_IB_TIMEOUT=99\n")
    found = variables.check(machine(tmp_path, NCCL_SHM_DISABLE="0"))
    assert [remedy.text for remedy in found.remedies] == [f"In {tmp_path}/.nccl.conf, set NCCL_IB_TIMEOUT=22."]


def test_a_refused_call_is_no_pass(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "CHECKS", {"refused": lambda _: os.stat(tmp_path / "absent")})
    assert run.examine(machine(tmp_path))["refused"].status == "unknown"


@pytest.fixture
def lock(monkeypatch, tmp_path):
    """Made as torch's FileBaton makes it. Only this process is searched for its holder."""
    path = tmp_path / ".cache/torch_extensions/py311_cu128/cpu adam/lock"
    path.parent.mkdir(parents=True)
    os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    os.utime(path, (path.stat().st_mtime - 60,) * 2)
    monkeypatch.setattr(procfs, "pids", lambda: [os.getpid()])
    monkeypatch.setattr(openers, "open_files", lambda: openers._search.__wrapped__(0))
    monkeypatch.setattr(build_locks.lock_files, "_work_of", lambda *_: (True, []))
    monkeypatch.setattr(channels, "mount_of", lambda *_: ("/", "ext4"))
    monkeypatch.setattr(python, "find", lambda *_: None)
    return path


def test_lock_is_stale_only_without_a_holder(lock, tmp_path):
    found = build_locks.check(machine(tmp_path))
    assert (found.status, found.remedies[0].commands) == ("fail", (f"rm '{lock}'",))
    assert build_locks.check(machine(tmp_path, TORCH_EXTENSIONS_DIR=str(lock.parents[1]))).status == "fail"
    assert build_locks.check(machine(tmp_path, XDG_CACHE_HOME=str(tmp_path / "other"))).status == "ok"
    with lock.open():
        assert build_locks.check(machine(tmp_path)).status == "ok"


def test_young_lock_on_a_shared_folder_may_be_another_hosts(lock, monkeypatch, tmp_path):
    monkeypatch.setattr(channels, "mount_of", lambda *_: ("/", "nfs4"))
    assert build_locks.check(machine(tmp_path)).status == "warn"
    os.utime(lock, (0, 0))
    assert build_locks.check(machine(tmp_path)).status == "fail"


@pytest.mark.parametrize(("source", "expected"), [("baton = FileBaton(path)", "fail"), ("with FileLock(path):", "ok")])
def test_file_of_a_kernel_lock_harms_only_an_older_torch(lock, monkeypatch, tmp_path, source, expected):
    lock.chmod(0o644)
    (tmp_path / "utils").mkdir()
    (tmp_path / "utils/cpp_extension.py").write_text(source)
    monkeypatch.setattr(python, "find", lambda *_: python.Python("python", tmp_path))
    assert build_locks.check(machine(tmp_path)).status == expected
