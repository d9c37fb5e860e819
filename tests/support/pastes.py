"""Small inputs for `analyze`, shaped as the real tools print them."""

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.readers.collection import Collection

SITE = "/env/lib/python3.11/site-packages/"
C10D = "torch/distributed/distributed_c10d.py"
TOP = ("<module>", "fit.py", 90)
BACKWARD = [("_engine_run_backward", "torch/autograd/graph.py", 7), ("loop", "fit.py", 40), TOP]
FETCH = [("fetch_sub_module", "deepspeed/runtime/zero/partitioned_param_coordinator.py", 3)]
FETCH += [("_call_impl", "torch/nn/modules/module.py", 5)]


def call(operation, function="loop", line=50):
    return [(operation, C10D, 11), (function, "fit.py", line), TOP]


def absolute(file):
    if file.startswith(("torch/", "deepspeed/")):
        return SITE + file
    return f"/env/lib/python3.11/{file}" if file in ("queue.py", "socket.py", "bdb.py", "pdb.py") else f"/job/{file}"


def py_spy(frames, rank=None, pid=None):
    pid = pid or 700 + (rank or 0)
    head = "" if rank is None else f"Process {pid}: python fit.py --local_rank={rank}\nPython v3.11.1 (/env/python)\n\n"
    rows = "".join(f"    {function} ({file}:{line})\n" for function, file, line in frames)
    return f'{head}Thread {pid} (idle): "MainThread"\n{rows}'


def traceback(frames, error, prefix=""):
    rows = ["Traceback (most recent call last):"]
    for function, file, line in reversed(frames):
        rows += [f'  File "{absolute(file)}", line {line}, in {function}', "    go_on()"]
    return "".join(f"{prefix}{row}\n" for row in [*rows, error])


def watchdog(rank, sequence=400, operation="ALLREDUCE", sizes=(5000, 5000), member=None):
    return (
        f"[rank{rank}]:[E203 10:00:00.1 ProcessGroupNCCL.cpp:9] [Rank {rank if member is None else member}] Watchdog "
        f"caught collective operation timeout: WorkNCCL(SeqNum={sequence}, OpType={operation}, NumelIn={sizes[0]}, "
        f"NumelOut={sizes[1]}, Timeout(ms)=600000) ran for 600020 milliseconds before timing out.\n"
    )


def watchdogs(ranks, *arguments):
    return "".join(watchdog(rank, *arguments) for rank in ranks)


def steps(count, first=1):
    return "".join(f" 1%|#  | {step}/900 [00:{step:02}<09:00, 1.00s/it]\n" for step in range(first, first + count))


def snapshot_of(*texts):
    collection = Collection()
    for number, text in enumerate(texts):
        collection.add_text(f"paste-{'abcdefgh'[number]}", text)
    return collection.snapshot()


def answer(*texts):
    """The verdict, and the first finding's id and suspects."""
    found = diagnose(snapshot_of(*texts))
    assert all(finding.confidence != "high" for finding in found.findings)
    return found.verdict, *((found.findings[0].id, found.findings[0].suspect_ids) if found.findings else ())


def with_locals(text, line, **variables):
    rows = "".join(f"            {name}: {value}\n" for name, value in variables.items())
    return text.replace(f":{line})\n", f":{line})\n        Locals:\n{rows}")


def nccl_log(rank, calls, counts=None, size=2, made=True):
    """`calls` are like "AllReduce 64", and `counts` their opCounts."""
    start = f"box:{70 + rank}:9 [{rank}] NCCL INFO "
    rows = [f"comm 0xc{rank} rank {rank} nranks {size} cudaDev {rank} busId 1 - Init COMPLETE"] * made
    for call, count in zip(calls, counts or [0] * len(calls), strict=True):
        name, elements = call.split()
        rows.append(
            f"{name}: opCount {count:x} sendbuff 0x1 recvbuff 0x2 count {elements} datatype 7 op 0 root 0 "
            f"comm 0xc{rank} [nranks={size}] stream 0x3"
        )
    return "".join(f"{start}{row}\n" for row in rows)
