"""Every tree with a GPU is constructed, and so is every answer of the driver. See fixtures/sysfs/README.md."""

import struct
import subprocess

import pytest

from hangdoc.doctor import gpus, pci
from hangdoc.doctor.checks import bus, peer_to_peer
from hangdoc.doctor.gpus import Card, Gpus
from tests.support.sysfs import build, config_space, machine

PASS_THROUGH, ACS_OFF, NO_RDMA = ("DMA-FQ", "identity"), ("0x001d", "0x0000"), (" rdma=mlx5_0", "")


def statuses(found):
    return " ".join(check(found).status for check in (peer_to_peer.check, bus.iommu, bus.acs))


@pytest.mark.parametrize(
    ("tree", "changes", "options", "expected"),
    [
        ("virtual-machine", [], {}, "n/a n/a n/a"),
        ("workstation", [], {}, "ok warn warn"),
        ("workstation", [PASS_THROUGH], {}, "ok ok ok"),
        ("workstation", [(" iommu=DMA-FQ", "")], {}, "ok ok ok"),
        ("workstation", [("DMA-FQ", "unmanaged")], {}, "ok unknown ok"),
        ("workstation", [("svm", "svm hypervisor")], {}, "ok unknown unknown"),
        ("workstation", [PASS_THROUGH, ("/0000:00:01.1/", "/")], {}, "ok unknown unknown"),
        ("workstation", [], {"link": "none"}, "ok n/a n/a"),
        ("workstation", [], {"link": "nvlink"}, "ok n/a n/a"),
        ("workstation", [], {"link": "unknown"}, "unknown warn warn"),
        ("workstation", [], {"link": None}, "unknown unknown unknown"),
        ("workstation", [], {"NCCL_P2P_DISABLE": "1"}, "ok n/a n/a"),
        ("workstation", [], {"NCCL_P2P_DISABLE": "true"}, "ok warn warn"),
        ("switched-server", [], {}, "ok ok warn"),
        ("switched-server", [ACS_OFF], {}, "ok ok ok"),
        ("switched-server", [("0x001d", "0x0001")], {}, "ok ok ok"),
        ("switched-server", [], {"link": "nvlink"}, "ok n/a warn"),
        ("switched-server", [NO_RDMA], {"link": "nvlink"}, "ok n/a n/a"),
    ],
)
def test_the_bus_counts_only_where_direct_copies_use_it(tmp_path, tree, changes, options, expected):
    build(tmp_path, tree, changes)
    assert statuses(machine(tmp_path, **options)) == expected


def test_recorded_machine_is_known_to_be_virtual(tmp_path):
    build(tmp_path, "virtual-machine")
    assert pci.is_virtual(tmp_path) and pci.device(tmp_path, "0000:00:03.0")


def test_remedy_touches_only_the_ports_on_the_way(tmp_path):
    build(tmp_path, "switched-server")
    script = "\n".join(['sudo() { echo "$3"; }', *bus.acs(machine(tmp_path)).remedies[-1].commands])
    ports = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.split()
    assert ports == ["0000:19:04.0", "0000:19:08.0", "0000:19:0c.0"]


def test_what_cannot_be_read_does_not_pass(tmp_path):
    build(tmp_path, "switched-server", [ACS_OFF], as_root=False)
    found = machine(tmp_path)
    assert statuses(found) == "ok ok unknown"
    found.root = tmp_path / "without-sys"
    assert statuses(found) == "ok unknown unknown"
    found.gpus = Gpus(unknown="The driver does not answer.")
    assert statuses(found) == "unknown unknown unknown"


def test_broken_configuration_space():
    circle = bytearray(config_space(None))
    struct.pack_into("<I", circle, 0x100, 0x0001 | 0x100 << 20)
    assert [pci.acs_redirects(each) for each in (bytes(circle), bytes(256), b"\xff" * 4096)] == [False, False, None]


@pytest.mark.parametrize(
    ("card", "options", "expected"),
    [
        ("NVIDIA GeForce RTX 4090", {"driver": "535.104.05"}, "fail"),
        ("NVIDIA GeForce RTX 4090", {"driver": "535.104.05", "NCCL_P2P_LEVEL": "NVL"}, "ok"),
        ("NVIDIA GeForce RTX 4090", {"driver": "550.40.07"}, "warn"),
        ("NVIDIA GeForce RTX 4090", {"link": "none"}, "ok"),
        ("NVIDIA GeForce RTX 3090", {"driver": "525.60.13"}, "warn"),
        ("NVIDIA GeForce RTX 3090", {"link": "nvlink"}, "ok"),
        ("NVIDIA RTX 4000 Ada Generation", {"driver": "535.104.05"}, "ok"),
    ],
)
def test_peer_to_peer_that_is_offered_in_vain(tmp_path, card, options, expected):
    build(tmp_path, "workstation")
    assert peer_to_peer.check(machine(tmp_path, card=card, **options)).status == expected


@pytest.mark.parametrize(
    ("names", "listed", "expected"),
    [
        ("AAA", "2, 0", [2, 0]),
        ("AAA", "1,-1,2", [1]),
        ("AAA", "0,7,1", [0]),
        ("AAA", "MIG-1a", []),
        ("ABA", "GPU-2,GPU-1a", [2, 1]),
        ("ABA", "0,1", None),
    ],
)
def test_visible_cards(names, listed, expected):
    cards = [Card(index, name, f"GPU-{index}abc", "") for index, name in enumerate(names)]
    chosen = gpus.visible(cards, {"CUDA_VISIBLE_DEVICES": listed})
    assert (chosen and [card.index for card in chosen]) == expected
