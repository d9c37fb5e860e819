"""What a frame is: whose, and what it does. Matched on module path and function, never on line numbers.

Each framework has one module, listed here. names.py has what their names mean in the user's code.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import takewhile

from hangdoc.diagnose.frameworks import (
    deepspeed,
    hugging_face,
    lightning,
    megatron,
    openrlhf,
    python,
    pytorch,
    ray,
    sglang,
    trl,
    verl,
    vllm,
)
from hangdoc.diagnose.frameworks.names import training_tool
from hangdoc.diagnose.model.engines import Duty
from hangdoc.diagnose.model.result import Origin
from hangdoc.diagnose.model.roles import Framework, Meaning, Role
from hangdoc.evidence import paths
from hangdoc.evidence.snapshot import Frame

_FRAMEWORKS: tuple[Framework, ...] = tuple(
    each.FRAMEWORK
    for each in (pytorch, deepspeed, hugging_face, lightning, megatron, ray, vllm, sglang, trl, verl, openrlhf, python)
)
HOOKS = {"lightning": lightning.HOOKS, "transformers": hugging_face.HOOKS}
_PACKAGES = {name for each in _FRAMEWORKS for name in each.packages}
_SCHEDULES = re.compile("|".join(each.schedules for each in _FRAMEWORKS if each.schedules))
# A pasted py-spy dump has only the path from the top of the package.
_LIBRARIES = {
    *("filelock", "fasteners", "tqdm", "datasets", "huggingface_hub", "safetensors", "triton", "requests", "urllib3"),
    *("wandb", "ray", "numpy", "fsspec", "botocore", "torchmetrics", "lightning_fabric", "lightning_utilities"),
    *("pudb", "ipdb", "debugpy", "IPython", "typing_extensions", "hydra", "zmq"),
}
_COPIES = re.compile(r"_?to|_?cuda|to_py_obj|(default_)?restore_location|_deserialize|load_file")
_MODEL_CODE = re.compile(r"transformers/models/|.*transformers_modules/")


@lru_cache(maxsize=4096)
def meaning(frame: Frame) -> Meaning | None:
    if origin(frame) == "user":
        return None
    for file, function, found in (row for each in _FRAMEWORKS for row in each.table):
        if re.match(file, _module_path(frame)) and re.fullmatch(function, frame.function):
            return found
    return None


def _module_path(frame: Frame) -> str:
    """py-spy shortens the path of a standard module only if it can see the folder."""
    return _in_a_checkout(frame) or paths.in_standard_library(frame.file) or frame.short_file or frame.file


def _in_a_checkout(frame: Frame) -> str | None:
    found = (each.checkout.search(frame.file) for each in _FRAMEWORKS if each.checkout)
    return next((each[1] for each in found if each), None)


@lru_cache(maxsize=4096)
def duty(frame: Frame) -> Duty | None:
    rows = (row for each in _FRAMEWORKS for row in each.duties)
    return next(
        (found for file, name, found in rows if re.fullmatch(name, frame.function) and re.search(file, frame.file)),
        None,
    )


@lru_cache(maxsize=4096)
def role(frame: Frame) -> Role | None:
    return found.role if (found := meaning(frame)) else None


def resting_role(frames: list[Frame]) -> Role | None:
    return role(innermost(frames)) if frames else None


def own_frame(frames: Iterable[Frame]) -> Frame | None:
    """The innermost of the user's."""
    return next(filter(is_user_code, frames), None)


def library_frames(frames: list[Frame]) -> Iterator[Frame]:
    """Those within the user's innermost."""
    return takewhile(lambda frame: not is_user_code(frame), frames)


def caller(frames: list[Frame]) -> Frame | None:
    """Whoever called into the standard library."""
    return next((frame for frame in frames if origin(frame) != "stdlib"), None)


def is_a_timer(frames: list[Frame]) -> bool:
    """A threading.Timer that waits. Its function is not on the stack."""
    return caller(frames) is None and [frame.function for frame in frames[:3]] == ["wait", "wait", "run"]


def host_tasks(frames: list[Frame]) -> list[str]:
    """Innermost first."""
    return [found.operation or "" for found in map(meaning, frames) if found and found.role is Role.HOST_WORK]


def may_copy(frames: list[Frame]) -> bool:
    """Work on the host, in a function that moves tensors to or from the GPU, and so may be waiting for it."""
    return any(_COPIES.fullmatch(frame.function) for frame in library_frames(frames))


def runs_a_schedule(frame: Frame) -> bool:
    return bool(_SCHEDULES.match(frame.short_file)) and not is_user_code(frame)


def runs_a_trainer(frame: Frame) -> bool:
    return any(hooks.runs_in.match(frame.short_file) for hooks in HOOKS.values())


def build_in(frames: list[Frame]) -> str | None:
    """What is being compiled, by the outermost frame that says so."""
    kinds = list(map(_build, library_frames(frames)))
    return next(filter(None, reversed(kinds)), None)


@lru_cache(maxsize=4096)
def _build(frame: Frame) -> str | None:
    rows = (row for each in _FRAMEWORKS for row in each.builds)
    return next(
        (kind for file, name, kind in rows if re.match(file, frame.short_file) and re.fullmatch(name, frame.function)),
        None,
    )


def makes_a_group(frames: list[Frame]) -> bool:
    return any(frame.function in pytorch.MAKE_A_GROUP and not is_user_code(frame) for frame in frames)


def is_inside_ray(frames: list[Frame]) -> bool:
    return (found := caller(frames)) is not None and origin(found) == "library" and package(found) == "ray"


def rays_collective(frames: list[Frame]) -> int | None:
    """The index of its frame. Those within it only wait for an actor."""
    own = takewhile(lambda frame: origin(frame) == "stdlib" or package(frame) == "ray", frames)
    return max((index for index, frame in enumerate(own) if role(frame) is Role.COLLECTIVE), default=None)


def worker_poll(frames: list[Frame]) -> int | None:
    """The index of its frame, unless the user's code runs within it."""
    return next((index for index, frame in enumerate(library_frames(frames)) if role(frame) is Role.WORKER_POLL), None)


def awaits_batch(frame: Frame) -> bool:
    return role(frame) is Role.DATA_LOADING and bool(pytorch.AWAITS_A_BATCH.fullmatch(frame.function))


def batch_wait(frames: list[Frame]) -> int | None:
    """The index of the outermost frame of a DataLoader's wait, which starts afresh every few seconds."""
    own = takewhile(lambda frame: origin(frame) == "stdlib" or awaits_batch(frame), frames)
    return max((index for index, frame in enumerate(own) if awaits_batch(frame)), default=None)


def innermost(frames: list[Frame]) -> Frame:
    if (index := rays_collective(frames)) is not None:
        return frames[index]
    return next((frame for frame in frames if role(frame) is not Role.WRAPPER), frames[0])


@lru_cache(maxsize=4096)
def package(frame: Frame) -> str:
    return (_in_a_checkout(frame) or frame.short_file or frame.file).partition("/")[0].removesuffix(".py")


@lru_cache(maxsize=4096)
def origin(frame: Frame) -> Origin:
    """Model code is the user's wherever it is installed: their branch may be in it."""
    if _MODEL_CODE.match(frame.short_file) or "/transformers_modules/" in frame.file or training_tool(frame):
        return "user"
    is_cloned = _in_a_checkout(frame) or megatron.FILES.search(frame.file)
    if (package(frame) in _PACKAGES and "/" in frame.short_file) or is_cloned:
        return "framework"
    if paths.is_installed(frame.file) or re.search(r"/bin/[^/.]+$", frame.file):
        return "library"
    if frame.file == frame.short_file and not frame.file.startswith("/"):
        if package(frame) in _LIBRARIES:
            return "library"
        if package(frame) in sys.stdlib_module_names:
            return "stdlib"
    has_no_file = frame.file.startswith("<frozen ") or frame.file.endswith("<string>")
    return "stdlib" if has_no_file or paths.in_standard_library(frame.file) else "user"


@lru_cache(maxsize=4096)
def is_user_code(frame: Frame) -> bool:
    return origin(frame) == "user"
