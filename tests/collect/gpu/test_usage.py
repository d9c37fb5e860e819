"""The real bindings of NVML, on a stand-in for the library."""

import json
import mmap
import os
from contextlib import ExitStack

import pytest

from hangdoc.collect.gpu.usage import mapped_devices
from tests.support.gpu import LOST, address, pretend_gpu

OURS, NEIGHBOUR, ON_THE_HOST = os.getpid(), 1, 5_000_000
START = f"""
import json, sys, msgspec
from hangdoc.collect.gpu import card_faults as devices, usage as gpu
pid, mapped = {OURS}, set(sys.argv[1:])
show = lambda found: print(msgspec.json.encode(found).decode())
"""


@pytest.fixture
def gpu(tmp_path):
    with pretend_gpu(tmp_path) as pretended:
        yield pretended


@pytest.mark.parametrize(
    ("load", "users", "shares", "expected"),
    [
        ([100, 40], [OURS], None, [100, 40, 100]),
        ([100, 40], [OURS, NEIGHBOUR], [OURS, 9, 9, NEIGHBOUR, 50, 40, OURS, 50, 0], [50, 0, 50]),
        ([100, 0], [OURS, NEIGHBOUR], [NEIGHBOUR, 100, 0], [0, 0, 0]),
        ([100, 40], [OURS, NEIGHBOUR], None, None),
        ([100, 40], [OURS, NEIGHBOUR], [], None),
        ([100, 40], [OURS, NEIGHBOUR], [77, 100, 40, OURS, 9000, 0], None),
        ([0, 0], [OURS, NEIGHBOUR], None, [0, 0, 0]),
        ([100, 40], [ON_THE_HOST], None, [100, 40, 100]),
        ([100, 40], [ON_THE_HOST, ON_THE_HOST + 1], [ON_THE_HOST, 100, 40], None),
        ([100, 40], [NEIGHBOUR], None, None),
    ],
)
def test_load_is_the_processs_own(gpu, load, users, shares, expected):
    gpu.set(1, load=load, users=users, **({} if shares is None else {"shares": shares}))
    found = json.loads(gpu.python(START + "show(gpu.load(pid, mapped))", "nvidia1"))
    assert (found and list(found.values())) == expected


def test_watch_dates_what_changes_and_remembers_a_lost_card(gpu, tmp_path):
    gpu.set(1, users=[OURS], ecc=[2], remap=[0], links=[1, 1, 0], recovery=[0])
    changes = [{}, {"ecc": 3, "remap": 1, "links": "1 0 0", "recovery": 1}, {"error": LOST}]
    code = f"""
followed, devices._COUNTS_ARE_FRESH_SECONDS = devices.Devices(pid), -1
for change in {changes}:
    for question, answer in change.items():
        open(f"{tmp_path}/state/1.{{question}}", "w").write(str(answer))
    followed.load(pid, mapped)
    show(followed.found([]))
"""
    looks = [json.loads(line) for line in gpu.python(START + code, "nvidia0", "nvidia1", "nvidia2").splitlines()]
    assert [[(each["address"], each["is_certain"]) for each in look] for look in looks] == [[(address(1), True)]] * 3
    dated = [{fault["kind"]: "time" in fault for fault in device["faults"]} for (device,) in looks]
    assert dated[:2] == [{"ecc": False}, dict.fromkeys(("ecc", "remap", "link", "reset"), True)] and dated[2]["lost"]


def test_kernels_log_is_read_although_the_driver_is_wedged(gpu):
    gpu.wedge()
    gpu.set(1, users=[OURS])
    gpu.log_xid(1, 119, "pid=4, name=nvidia-smi, Timeout after 6s of waiting for RPC response")
    gpu.log_xid(2, 94, f"pid={OURS}, name=python, Ch 00000008")
    code = """
from types import SimpleNamespace as Fake
gpu.mapped_devices = lambda _: mapped
assert gpu.load(pid, mapped) is None
reader = Fake(pid=pid, ended=False, started=0, rank=Fake(rank=0), devices=devices.Devices(pid))
from hangdoc.collect.capture.devices import add_devices
add_devices([reader], [])
show(reader.rank.devices)
"""
    found = json.loads(gpu.python(START + code, *(f"nvidia{card}" for card in range(4))))
    faults = {each["index"]: (each.get("is_certain"), each["faults"][0]["xid"]) for each in found if "faults" in each}
    assert faults == {1: (None, 119), 2: (True, 94)}


@pytest.mark.parametrize(
    ("driver", "device", "expected"),
    [
        ("libascend_hal.so", "davinci_manager", {"davinci_manager"}),
        ("libze_intel_gpu.so.1", "dri/renderD128", {"dri/renderD128"}),
        ("libdxcore.so", "dxg", {"dxg"}),
        ("libEGL_mesa.so", "dri/renderD128", set()),
        ("libascend_hal.so", "other", set()),
    ],
)
def test_other_accelerators_count_once_their_device_is_open(tmp_path, driver, device, expected):
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / driver).write_text("x")
    with ExitStack() as held, open(tmp_path / driver, "r+b") as library, open(tmp_path / "dev" / device, "w"):
        held.enter_context(mmap.mmap(library.fileno(), 1))
        assert mapped_devices(OURS) == expected
