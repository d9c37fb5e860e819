"""Frames that work or wait on the host: loaders, compilers, locks, files and sockets."""

import re

from hangdoc.diagnose.meaning.roles import Meaning, Role, Table

_COMPILERS = (
    r"torch/(_inductor/|_dynamo/|utils/cpp_extension\.py)|triton/(compiler|backends)/|deepspeed/ops/op_builder/"
)
_COMPILED_CODE = r"torch/_inductor/(runtime/|output_code|utils\.py|cudagraph)|torch/_dynamo/external_utils"
_LOCK_FILES = r"filelock(/|\.py)|fasteners/process_lock\.py|portalocker/|torch/utils/file_baton\.py"
_TOKENIZERS = r"transformers/(tokenization|image_processing|feature_extraction|processing)_|datasets/"

# `multiprocess` is a copy of `multiprocessing`, which datasets uses.
TABLE: Table = (
    (r"torch/utils/data/_utils/worker\.py", "_worker_loop", Meaning(Role.LOADER_WORKER)),
    (r"torch/utils/data/", ".*", Meaning(Role.DATA_LOADING)),
    (r"torch/serialization\.py|safetensors/", ".*save.*|serialize.*", Meaning(Role.HOST_WORK, "saving")),
    (r"torch/serialization\.py|safetensors/", ".*", Meaning(Role.HOST_WORK, "loading weights")),
    (r"transformers/modeling_utils\.py", "save_pretrained", Meaning(Role.HOST_WORK, "saving")),
    (r"transformers/modeling_utils\.py", "from_pretrained", Meaning(Role.HOST_WORK, "loading weights")),
    (_COMPILED_CODE, ".*", Meaning(Role.WRAPPER)),
    (_COMPILERS, ".*", Meaning(Role.HOST_WORK, "compiling")),
    (r"datasets/utils/py_utils\.py", "iflatmap_unordered", Meaning(Role.WORKER_POLL)),
    (_TOKENIZERS, ".*", Meaning(Role.HOST_WORK, "preparing data")),
    (r"<frozen importlib", ".*", Meaning(Role.HOST_WORK, "importing")),
    (r"(threading|queue)\.py", r"_?wait.*|join|_shutdown|acquire|get|put|__enter__", Meaning(Role.THREAD_WAIT)),
    (r"concurrent/futures/thread\.py|multiprocess(ing)?/pool\.py", r"run|worker", Meaning(Role.POOL_TASK)),
    (r"concurrent/futures/|multiprocess(ing)?/pool\.py", r"(?!_worker|_process_|_handle).*", Meaning(Role.POOL_WAIT)),
    (r"subprocess\.py|multiprocess(ing)?/(connection|queues|popen_\w+)\.py", ".*", Meaning(Role.CHILD_WAIT)),
    (r"(socket|ssl|http/client)\.py", ".*", Meaning(Role.SOCKET_WAIT)),
    (r"asyncio/base_events\.py", r"_run_once|run_forever", Meaning(Role.EVENT_LOOP)),
    (r"asyncio/tasks\.py", "sleep", Meaning(Role.EVENT_LOOP)),
    (_LOCK_FILES, ".*", Meaning(Role.FILE_LOCK)),
    (r"selectors\.py", ".*", Meaning(Role.FILE_WAIT)),
)  # fmt: skip

SLEEP_IN_SOURCE = re.compile(r"\bsleep\(")

# In these a rank waits for its workers' next batch, directly or through the thread that pins memory.
AWAITS_A_BATCH = re.compile(r"_try_get_data|_get_data")
# Inside that wait it rebuilds each tensor, and asks the worker for its memory.
REBUILDS_A_TENSOR = re.compile(r"(.*/)?torch/multiprocessing/reductions\.py")
# How often a DataLoader without a timeout of its own looks whether its workers live.
LOADER_CHECK_SECONDS = 5.0
# Children that every user of multiprocessing has, and that nobody waits for.
HOUSEKEEPER = re.compile(r".*/multiprocess(ing)?/(resource_tracker|forkserver)\.py")
SERVES_A_QUEUE = re.compile(r".*/multiprocess(ing)?/managers\.py")
BETWEEN_PROCESSES = re.compile(r".*/(multiprocess(ing)?/|subprocess\.py|concurrent/futures/process\.py)")
# Frames that are on the stack only while something is compiled. Others of these packages also run the result.
BUILDS = (
    (re.compile(r"deepspeed/ops/op_builder/"), re.compile(r"(jit_)?load"), "deepspeed"),
    (re.compile(r"torch/utils/cpp_extension\.py"), re.compile(r"_jit_compile|_run_ninja_build"), "extension"),
    (re.compile(r"torch/_dynamo/convert_frame\.py"), re.compile(r"_?compile(_inner)?"), "torch.compile"),
    (re.compile(r"torch/_inductor/"), re.compile(r"_?compile_fx\w*|\w+_compiler|precompile"), "torch.compile"),
    (re.compile(r"torch/_inductor/(async_compile|cpp_builder)\.py"), re.compile(r".*"), "torch.compile"),
    (re.compile(r"triton/(compiler/compiler|runtime/build)\.py"), re.compile(r"compile|_build"), "triton"),
)
DEEPSPEED_BUILDER = re.compile(r"\b([A-Za-z]+Builder)\(\)\.(jit_)?load\(")
COMPILER_PROGRAM = re.compile(
    r"([\w.]+-)*(cc1|cc1plus|lto1|gcc|cc|[cg]\+\+|clang(\+\+)?|nvcc|cicc|ptxas|cudafe\+\+|hipcc|ninja|collect2)(-[\d.]+)?"
)
SHARED_FILE_SYSTEM = re.compile(r"nfs\d?|lustre|gpfs|ceph|cifs|smb\d?|beegfs|wekafs|panfs|9p|virtiofs|fuse(\..*)?")
# Calls that take `timeout=` in seconds, by their whole dotted name.
CONNECTS_WITH_A_TIMEOUT = re.compile(
    r"(.*\.)?(urlopen|create_connection|HTTPS?Connection)|(requests|httpx|(.*\.)?_?session)\.(get|post|put|head|request)"
)
RUNS_WITH_A_TIMEOUT = re.compile(r"(subprocess\.|sp\.)(run|call)|(.*\.)?check_(call|output)|.*\.(communicate|wait)")
# A server's thread or task has nothing to do while one of these is the innermost frame of a package's.
AWAITS_REQUESTS = re.compile(r"serve_forever|_run_once|run_forever|accept|_worker|main_loop|wait_closed")
# Where inference servers spin on a whole core while they wait: the file, the function, and the calls that are work.
SERVER_SPINS = (
    (re.compile(r".*/vllm/.*/shm_broadcast\.py"), re.compile(r"acquire_(read|write)"), ()),
    (re.compile(r".*/sglang/srt/"), re.compile(r"event_loop_\w+"), ("run_batch", "process_batch_result")),
)
# Calls that look for a request, and return without one.
LOOKS_FOR_A_REQUEST = re.compile(
    r".*\.((\w+_nowait|poll|empty|qsize|select)\(.*|(get|recv\w*)\(.*(NOBLOCK|DONTWAIT|False|timeout=).*)"
)
SOCKET_METHODS = frozenset({"recv", "recv_into", "recvfrom", "send", "sendall", "accept", "connect"})
