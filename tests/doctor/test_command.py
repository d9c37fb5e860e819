"""The whole command, in a network of its own. GPUs are pretended; links, mounts, limits and refusals are real."""

import ast
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.support import machine, nccl, seccomp
from tests.support.jobs import HANGDOC, ROOT, started, wait_until
from tests.support.network import hosts

pytestmark = [pytest.mark.live, pytest.mark.light, machine.needs_root]

SECRET = "correct-horse-battery"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nccl.nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def network():
    with hosts(2) as made:
        yield made


@pytest.fixture
def start(network, tmp_path):
    """On a host named node, with a /dev/shm of 2 GB, after the shell commands in `first`."""

    @contextmanager
    def start(*arguments, first=":", prefix=(), env=None):
        (tmp_path / "hosts").write_text(f"{network.address(0)} node\n")
        (tmp_path / "tmp").mkdir(exist_ok=True)
        setup = (
            "unset CUDA_VISIBLE_DEVICES GLOO_SOCKET_IFNAME; echo node >/proc/sys/kernel/hostname; ulimit -Sn 1024; "
            f'mount --bind hosts /etc/hosts; mount -t tmpfs -o size=2g shm /dev/shm; {first}; exec "$@" >report'
        )
        command = [*network.on(0), "unshare", "--uts", "sh", "-ec", setup, "-", *prefix, *HANGDOC, "doctor", *arguments]
        own = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path / "tmp"), "PYTHONPATH": str(ROOT), "API_KEY": SECRET}
        with started(command, tmp_path, {**own, "PATH": f"{os.environ['PATH']}:/usr/sbin", **(env or {})}) as doctor:
            yield doctor

    return start


@pytest.fixture
def doctor(start, tmp_path):
    def doctor(*arguments, status=0, **options):
        with start(*arguments, **options) as running:
            wait_until(lambda: running.process.poll() is not None, 240)
            text = (tmp_path / "report").read_text()
            assert running.process.returncode == status, running.log + text
            wait_until(lambda: not running.processes(), what="its processes to end")
        assert SECRET not in text + running.log and not list((tmp_path / "tmp").glob("hangdoc-*"))
        return json.loads(text) if "--json" in arguments else text

    return doctor


@pytest.fixture
def probe(doctor, library, tmp_path):
    def probe(states, *arguments, status, **variables):
        python = nccl.python_with_a_pretended_torch(tmp_path)
        env = {**nccl.cards(library, tmp_path, states), **variables}
        return doctor("--probe", "--python", python, "--json", *arguments, status=status, env=env)

    return probe


def troubles(report):
    return {check["id"]: check["status"] for check in report["checks"] if check["status"] not in ("ok", "n/a")}


def outcomes(report):
    return [attempt["outcome"] for attempt in report["probe"]["attempts"]]


def seen_by_the_ranks(folder):
    return [ast.literal_eval(file.read_text()) for file in folder.glob("*.seen")]


def test_healthy_machine_raises_no_alarm_for_a_plain_user(doctor):
    report = doctor("--json", prefix=machine.AS_NOBODY, first="export CUDA_VISIBLE_DEVICES=")
    assert troubles(report) == {} and report["status"] == "ok"


def test_machine_with_many_faults(doctor, library, tmp_path):
    (lock := tmp_path / "built/cpu_adam/lock").parent.mkdir(parents=True)
    os.close(os.open(lock, os.O_CREAT | os.O_EXCL))
    os.utime(lock, (0, 0))
    first = (
        "mount -o remount,size=64m /dev/shm; ulimit -n 1000; ip link set eth0 down; ip link set eth0 name docker0 up"
    )
    env = nccl.cards(library, tmp_path, "ii", "NVIDIA GeForce RTX 4090")
    env |= {"TORCH_EXTENSIONS_DIR": "built", "DEEPSPEED_TIMEOUT": "1800", "NNODES": "2"}
    wait = "until ip link show docker0 | grep -q 'state UP'; do :; done"
    text = doctor(status=1, first=f"{first}; {wait}", env=env)
    labels = {words[1]: words[0] for line in text.splitlines() if len(words := line.split()) > 2 and line[2] != " "}
    expected = dict.fromkeys(["peer-to-peer", "shared-memory", "interface", "build-locks"], "FAIL")
    expected |= dict.fromkeys(["open-files", "host-name", "variables"], "WARN") | {"iommu": "?", "acs": "?"}
    assert expected.items() <= labels.items(), text
    assert [line for line in text.splitlines() if len(line) > 80 and str(tmp_path) not in line] == []


@pytest.mark.parametrize(
    ("error", "status", "call"), [("EACCES", "fail", "process_vm_readv"), ("EPERM", "warn", "ptrace")]
)
def test_obstacle_is_named(doctor, error, status, call):
    report = doctor("--json", prefix=seccomp.refusing(error), status=int(status == "fail"))
    assert troubles(report).items() >= {"attach-child": status, "attach-other": status}.items()
    told = json.dumps(report["checks"][1])
    assert "seccomp filter" in told and f"`{call}`" in told and "hangdoc run -- " in told


def test_probe_keeps_to_idle_gpus_and_out_of_the_jobs_files(probe, tmp_path):
    job = {
        "MASTER_PORT": "1",
        "NCCL_COMM_ID": "node:1",
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": "p",
        "NCCL_DEBUG_FILE": "log",
    }
    report = probe("iPMLFii", status=0, **job)
    assert (report["probe"]["gpus"], outcomes(report)) == ([0, 5, 6], ["works"])
    seen = seen_by_the_ranks(tmp_path)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in seen] == ["GPU-0,GPU-5,GPU-6"] * 3
    assert not job.items() & seen[0].items()


@pytest.mark.parametrize(("flags", "status", "ranks"), [([], 2, 0), (["--even-if-busy"], 0, 2)])
def test_probe_of_gpus_in_use(probe, tmp_path, flags, status, ranks):
    probe("iP", *flags, status=status)
    assert len(seen_by_the_ranks(tmp_path)) == ranks


def test_probe_stops_for_a_job_that_starts_meanwhile(probe):
    takes_a_gpu = "os.write(os.open('cards', os.O_WRONLY), b'P'); 1 / 0"
    report = probe("ii", status=1, BROKEN="P2P", WHEN_BROKEN=takes_a_gpu)
    assert outcomes(report) == ["error"] and report["probe"]["broken"] == []


@pytest.mark.parametrize(
    ("broken", "effect", "expected", "blamed"),
    [
        ("P2P", "threading.Event().wait()", ["hangs", "works"], ["peer-to-peer"]),
        ("P2P SHM", "tensor.right = False", ["wrong-sum"] * 3 + ["works"], ["peer-to-peer", "shared-memory"]),
        ("P2P SHM NET", "raise OSError(os.environ['API_KEY'])", ["error"] * 5, []),
    ],
)
def test_probe_tries_one_detour_after_another(probe, broken, effect, expected, blamed):
    report = probe(
        "ii", "--probe-timeout", 4 if "hangs" in expected else 60, status=1, BROKEN=broken, WHEN_BROKEN=effect
    )
    assert (outcomes(report), report["probe"]["broken"]) == (expected, blamed)


def test_broken_shared_memory_of_gpus_without_peer_to_peer(probe):
    report = probe("ii", status=1, NCCL_P2P_DISABLE="1", BROKEN="SHM", WHEN_BROKEN="os.abort()")
    assert (outcomes(report), report["probe"]["broken"]) == (["error", "works"], ["shared-memory"])
    assert report["checks"][-1]["remedies"][0]["commands"] == ["export NCCL_SHM_DISABLE=1"]


def test_torch_without_cuda_blames_no_transport(probe):
    assert outcomes(probe("ii", status=2, NO_CUDA="1")) == ["not-started"]


def test_python_without_torch(doctor):
    assert "Found no torch in" in doctor("--probe", "--python", "/bin/false", status=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_probe_leaves_nothing(start, library, tmp_path, number):
    python, env = nccl.python_with_a_pretended_torch(tmp_path), nccl.cards(library, tmp_path, "ii")
    arguments = ["--probe", "--python", python, "--probe-timeout", 600]
    with start(*arguments, prefix=["env", "--default-signal"], env={**env, "BROKEN": "P2P"}) as doctor:
        wait_until(lambda: len(list(tmp_path.glob("*.seen"))) == 2, 120, lambda: doctor.log)
        assert len(psutil.Process(doctor.pid).children(recursive=True)) == 4
        doctor.process.send_signal(number)
        doctor.finish(status=-number if number == signal.SIGKILL else 128 + number)
        wait_until(lambda: not doctor.processes(), what="its processes to end")
        assert "Traceback" not in doctor.log
        # All that a frozen machine would leave.
        assert "NCCL_P2P_DISABLE=1 hangdoc doctor --probe" in doctor.log
    assert number == signal.SIGKILL or not list((tmp_path / "tmp").iterdir())


@pytest.mark.patient
def test_gloo_on_an_interface_that_drops_its_traffic(doctor, network):
    """What a host sends to its own address passes loopback. From there, a route takes it to a switch with no taker."""
    ip, address = [*network.on(0), machine.program("ip")], network.address(0)
    for command in (
        f"neighbour add {address} lladdr 02:00:00:00:00:01 dev eth0",
        f"route add {address} dev eth0 table 7",
        f"rule add priority 1 to {address} ipproto tcp table 7",
        "rule add priority 2 table local",
        "rule delete priority 0",
    ):
        subprocess.run([*ip, *command.split()], check=True)
    report = doctor("--probe", "--probe-timeout", 8, "--json", status=1, first="export CUDA_VISIBLE_DEVICES=")
    assert (outcomes(report), report["probe"]["broken"]) == (["hangs", "works"], ["network"])
    assert os.path.dirname(report["probe"]["python"]) == os.path.dirname(sys.executable)


@pytest.mark.patient
def test_cut_link_in_the_place_of_peer_to_peer(doctor, network, library, tmp_path):
    network.cut(1)
    python, env = nccl.python_with_gloo_for_nccl(tmp_path, network), nccl.cards(library, tmp_path, "ii")
    text = doctor("--probe", "--python", python, "--probe-timeout", 8, status=1, env=env)
    assert "Peer-to-peer copies between the GPUs are broken." in text and "export NCCL_P2P_DISABLE=1" in text, text
    assert "a billion weights takes" in " ".join(text.split())
