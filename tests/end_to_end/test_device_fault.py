"""Jobs on pretended GPUs. They are no scenarios, since hangdoc itself must be given the stand-ins."""

import json
from dataclasses import dataclass

import pytest

from tests.support.gpu import LOST, address, pretend_gpu
from tests.support.standin import at_step_3, at_the_start, rank_processes, standin

pytestmark = [pytest.mark.live, pytest.mark.patient]

# As under torchrun, each rank maps every card.
TAKES_THE_CARDS = at_the_start("""
    import mmap, torch.cuda
    cards = [mmap.mmap(os.open(f"dev/nvidia{card}", os.O_RDWR), 1) for card in range(4)]
""")
WAITS = at_step_3("print('on the GPU'); torch.cuda.synchronize()", "True")


def waiting_job(folder):
    return standin(folder, TAKES_THE_CARDS, *WAITS, env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, ready="on the GPU")


def falls_off_the_bus(gpu, pids):
    gpu.set(2, error=[LOST])
    gpu.log_xid(2, 79, "pid='<unknown>', name=<unknown>, GPU has fallen off the bus.")
    gpu.log_xid(3, 74, "pid='<unknown>', name=<unknown>, NVLink: fatal error detected on link 6")


def has_only_harmless_faults(gpu, pids):
    gpu.set(1, ecc=[3], remap=[1], links=[1, 0], recovery=[4])
    gpu.log_xid(1, 79, ago=600)
    gpu.log_xid(1, 79, priority=12)
    gpu.log_xid(4, 79)
    gpu.log_xid(2, 31, f"pid={pids[2]}, name=python, Ch 00000008")
    gpu.log_xid(3, 145, "RLW_RXPIPE Nonfatal XC0 i0 Link 12 (0x04 0x08)")


@dataclass
class Job:
    happens: object
    finding: str
    suspects: list
    unlike: tuple = ()


JOBS = [
    Job(falls_off_the_bus, "device-fault", [2]),
    Job(has_only_harmless_faults, "transport-stall", [], unlike=("device-fault",)),
]


@pytest.mark.parametrize("case", JOBS, ids=lambda case: case.happens.__name__)
def test_ranks_that_wait_on_their_cards(tmp_path, case):
    with pretend_gpu(tmp_path) as gpu, waiting_job(tmp_path) as job:
        pids = [rank.pid for rank in rank_processes(job)]
        for card, pid in enumerate(pids):
            gpu.set(card, users=[pid], load=[100, 0])
        case.happens(gpu, pids)
        (finding,) = json.loads(gpu.hangdoc("dump", job.pid, "--json", "--save", tmp_path / "saved.json"))["findings"]
    assert (finding["id"], finding["suspect_ranks"]) == (case.finding, case.suspects)
    if case.suspects:
        assert finding["confidence"] == "high" and finding["lies_in"] == "host"
        assert finding["summary"].startswith(f"GPU 2 ({address(2)}) on ") and "(Xid 79)" in finding["summary"]
        assert "unknown" not in (tmp_path / "saved.json").read_text()


def test_rank_that_died_of_its_card_where_nvml_lists_the_hosts_pids(tmp_path):
    with pretend_gpu(tmp_path) as gpu, waiting_job(tmp_path) as job:
        ranks = rank_processes(job)
        ranks[0].parent().suspend()  # or it would end the others
        ranks[2].kill()
        for card in range(4):
            gpu.set(card, users=[5_000_000 + card] * (card != 2), load=[100, 0])
        gpu.log_xid(2, 95, "pid=5000002, name=python, Uncontained: FBHUB. RST: Yes, D-RST: No")
        (finding,) = json.loads(gpu.hangdoc("dump", job.pid, "--json"))["findings"]
    assert (finding["id"], finding["suspect_ranks"], finding["confidence"]) == ("device-fault", [2], "medium")
