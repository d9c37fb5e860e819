"""What the collective libraries besides NCCL and gloo print, and those that watch over a job's ranks."""

from __future__ import annotations

from hangdoc.readers.messages.rows import RANKS, Row, table

_DEEPEP = "DeepEP gave up waiting for its peers"
_HOROVOD_DIFFERS = "Horovod found that the ranks' calls differ"
_HCCL_WAITED = "HCCL gave up waiting for a peer in a collective"
_NVSHMEM = "NVSHMEM gave up waiting for its peers"
_RAY_WAITED = "a Ray collective gave up waiting for its first rank"
_HCCL_LINK = "a link between NPUs had an error"
# The ranks follow, one to a line.
HOROVOD_LIST = Row("absent", r"will cause deadlock\. (?:missing|stalled) ranks:")

TABLES = (
    table("libstdc++ vterminate.cc", "aborts", Row("failed", r"terminate called after throwing an instance")),
    table(
        "DeepEP csrc/ and its kernels",
        "DeepEP errors",
        Row("gave-up", r"deepep (?:error:)? [a-z()_-]{0,50}? timeout", _DEEPEP, only_if=r"DeepEP(?!\w)"),
        Row("gave-up", r"dispatch cpu wait exception", _DEEPEP),
    ),
    table(
        "NVSHMEM host/proxy/proxy.cpp, device/ibgda_device.cuh",
        "NVSHMEM errors",
        Row("gave-up", r"received timeout signal from gpu thread", _NVSHMEM),
        Row("gave-up", r"ibgda_poll_cq timeout", _NVSHMEM),
    ),
    table(
        "HCCL's table of error codes; torch_npu NPUException.h",
        "HCCL errors",
        Row("gave-up", r"ei0002\)?:", _HCCL_WAITED),
        Row("gave-up", r"hccl fftsplus task timeout", _HCCL_WAITED),
        Row("gave-up", r"wait execution of the notify register times out", _HCCL_WAITED),
        Row("gave-up", r"getting socket times out", "HCCL gave up waiting for a peer to connect"),
        Row("clients-missing", r"failed to collect cluster information of the communicator"),
        Row("sizes-differ", r"ei0005\)?:", "HCCL found that the ranks' calls differ"),
        Row("network", r"an error cqe occurred during", "a transfer between NPUs failed"),
        Row("network", r"ei0009\)?:", _HCCL_LINK),
        Row("network", r"reason= \[? (?:device network)? link error", _HCCL_LINK),
        Row("peer-lost", r"reason= \[? suspect remote error"),
    ),
    table(
        "oneCCL pmi_resizable_simple_internal.cpp",
        "oneCCL errors",
        Row("gave-up", r"kvs get error: timeout limit", "oneCCL gave up waiting for its peers to join"),
    ),
    table(
        "Horovod common/stall_inspector.cc, controller.cc, common.h",
        "Horovod's messages",
        Row(
            "gave-up",
            r"are waiting for remainder of ranks for more than",
            "Horovod reported ranks that it still waits for",
        ),
        HOROVOD_LIST,
        Row("absent", rf"\[missing ranks: {RANKS}\]"),
        Row("sizes-differ", r"tensor shapes: one rank sent a tensor", _HOROVOD_DIFFERS),
        Row("sizes-differ", r"mismatched (?:operations|data types): one rank", _HOROVOD_DIFFERS),
        Row("peer-lost", r"horovod has been shut down\. this was caused by"),
    ),
    table(
        "XLA service/rendezvous.cc",
        "XLA's messages",
        Row(
            "gave-up",
            r"seconds exceeded\. exiting to ensure a consistent program state",
            "XLA gave up waiting for its other devices",
        ),
        # A slow start draws the same warning, and then takes it back. So only the last of a run counts.
        Row(
            "gave-up",
            r"seconds and may be stuck (?!.{0,5000}? (?:thread is unstuck|may be stuck))",
            "XLA reported devices that it still waits for",
        ),
    ),
    table(
        "Ray util/collective/collective_group/; train/v2's sync_actor.py, exceptions.py; compiled_dag_ref.py",
        "Ray's output",
        Row("absent", rf"for the following ranks to join the `.{{1,80}}?` call: \[{RANKS}\]"),
        Row("absent", rf"ranks have not joined the collective operation: \[{RANKS}\]"),
        Row("gave-up", r"the collective operation timed out after", "Ray Train gave up waiting for its workers"),
        Row("gave-up", r"increase ray_cgraph_get_timeout", "Ray's compiled graph gave up waiting for its workers"),
        Row("gave-up", r"unable to get the nccluniqueid from the store", _RAY_WAITED),
        Row("gave-up", r"timed out waiting for gloo rendezvous metadata", _RAY_WAITED),
    ),
    table(
        "nvidia-resiliency-ext fault_tolerance/rank_monitor_server.py; fairseq distributed_timeout_wrapper.py",
        "heartbeat messages",
        Row(
            "gave-up",
            r"did not get (?:initial|subsequent) heartbeat\. waited",
            "a rank's monitor got no heartbeat from it",
        ),
        Row(
            "gave-up",
            r"' has been open for [\d.]{1,12} seconds",
            "a rank's monitor saw it stay too long in one section",
        ),
        Row("gave-up", r"killing job for not making progress in", "fairseq ended a job that made no progress"),
    ),
)
