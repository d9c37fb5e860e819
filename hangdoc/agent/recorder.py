"""Notes each sharded module that a rank enters, and each collective that it issues.

It hooks small functions that return at once, so it is on no stack that waits and in no traceback of a collective.

A step has thousands of events, and each finds the CPU's caches cold. So whatever is the same for the next such event is
kept, and few frames are touched: Python builds an object for each.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import weakref
from collections.abc import Callable
from sys import _getframe
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from . import flight, imports, outline, wire
from .descriptors import Descriptor
from .faults import FRAMEWORKS, is_the_jobs
from .ring import Ring

_COLLECTIVE = re.compile(
    r"_?(all_reduce|all_gather|reduce_scatter|all_to_all|broadcast|barrier|reduce|gather|scatter)"
    r"(_single|_base|_tensor|_into_tensor|_coalesced)?"
)
_NOT_THE_USERS = re.compile(
    r"<|.*/lib(64)?/python\d\.\d+t?/(?!(site|dist)-packages)|.*-packages/(?!transformers/models/)"
)
# These never call the job's code, so no line of the user's is between one of them and the collective that it issues.
_PLUMBING = re.compile(
    r"deepspeed\.(comm\.|runtime\.zero\.partition_parameters$)|torch\.distributed\.fsdp\..*_collectives$"
)
_MAX_FRAMES, _NEAR_FRAMES = 64, 6
# How far above a note the framework's own frame is: only the hook is between them.
_CALLER = 2
_TENSOR_NAMES = ("tensor", "input_tensor", "input")
_BEFORE_JOINING = "_check_valid_timeout"
_CHECK, _CHECK_AND_RECORD = "_rank_not_in_group", "_hangdoc_rank_not_in_group"


class _Model:
    def __init__(self, ring: Ring, name: int, root: Any) -> None:
        self.ring, self.name = ring, name
        self.parameters = outline.parameter_names(root)
        self.root = id(root)
        self.passes = 0
        self.is_in_forward = False


class _Module:
    """With the user's frame that last called it: its depth from the hook, its code and instruction, and the record."""

    __slots__ = ("code", "depth", "index", "instruction", "model", "record")

    def __init__(self, model: _Model, index: int) -> None:
        self.model, self.index = model, index
        self.code: CodeType | None = None
        self.depth = self.instruction = 0
        self.record = b""


class _Recorder:
    def __init__(self) -> None:
        self.share: Callable[[Descriptor | None], None] | None = None
        self.broken = False
        self._ring: Ring | None = None
        self._parents_rings: list[Ring | None] = []
        self.reset()

    def reset(self) -> None:
        self._parents_rings.append(self._ring)  # to free it would close a descriptor, whose number may be the job's now
        self._ring = None
        self.modules: dict[int, _Module] = {}  # by id(): nothing here keeps one alive
        self._models_seen = self._groups_seen = self._batches = 0
        # By the id() of the code, which `_codes` keeps alive: to hash it would read all of it each time.
        self._sites: dict[int, int] = {}
        self._plumbing: set[int] = set()
        self._operations: dict[int, tuple[int, str, Any]] = {}  # the number of its name; its tensor's name and type
        self._codes: list[CodeType] = []
        self._groups: dict[int, list[int]] = {}  # by id(): the number of its name, and its calls so far

    def _opened(self) -> Ring:
        if self._ring is None:
            self._ring = Ring()
            if self.share:
                self.share(self._ring.descriptor)
        return self._ring

    def joining(self, *_: Any, **__: Any) -> None:
        flight.turn_on()
        if self.share:
            self.share(None)

    def _site(self, frame: FrameType | None, most: int) -> tuple[int, FrameType | None, int]:
        """The user's nearest frame: the number of its name, itself, and how far up it is."""
        for distance in range(most):
            if frame is None:
                break
            site = self._sites.get(id(frame.f_code))
            if site is None:
                site = self._learn_site(frame)
            if site:
                return site, frame, distance
            frame = frame.f_back
        return 0, None, 0

    def _learn_site(self, frame: FrameType) -> int:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        is_users = module.partition(".")[0] not in FRAMEWORKS and not _NOT_THE_USERS.match(code.co_filename)
        site = self._opened().name("site", code.co_name, os.path.abspath(code.co_filename)) if is_users else 0
        self._codes.append(code)
        self._sites[id(code)] = site
        if _PLUMBING.match(module):
            self._plumbing.add(id(code))
        return site

    def collective(self, group: Any) -> None:
        counted = self._groups.get(id(group)) or self._find_group(group)
        if counted is None:
            return
        frame = _getframe(_CALLER)
        operation, argument, tensor = self._operations.get(id(frame.f_code)) or self._learn_operation(frame.f_code)
        data: Any = frame.f_locals.get(argument)
        size = data.shape.numel() if type(data) is tensor else -1
        site = line = 0
        # A sharded model issues hundreds in a step, far beneath the user's line, and its modules have their own sites.
        try:
            is_far = self.modules and id(_getframe(_CALLER + _NEAR_FRAMES).f_code) in self._plumbing
        except ValueError:
            is_far = False
        if not is_far:
            is_frequent = self.modules and argument.startswith("input")  # as the calls that gather and reduce shards
            site, users, _ = self._site(frame.f_back, _NEAR_FRAMES if is_frequent else _MAX_FRAMES)
            line = (users and users.f_lineno) or 0
        counted[1] += 1
        (self._ring or self._opened()).add(wire.CALL, counted[0], operation, site, line, counted[1], size)

    def _find_group(self, group: Any) -> list[int] | None:
        c10d = sys.modules[imports.C10D]
        group = c10d.GroupMember.WORLD if group is None else group
        if id(group) not in self._groups and isinstance(group, c10d.ProcessGroup):
            self._groups_seen += 1
            name, members = c10d._world.pg_names[group], c10d._world.pg_group_ranks[group]
            listed = () if group is c10d.GroupMember.WORLD else members
            label = self._opened().name("group", name, self._groups_seen, group.rank(), len(members), *listed)
            self._groups[id(group)] = [label, 0]
            weakref.finalize(group, self._groups.pop, id(group), None).atexit = False
        return self._groups.get(id(group))

    def _learn_operation(self, code: CodeType) -> tuple[int, str, Any]:
        name = self._opened().name("call", _COLLECTIVE.sub(r"\1", code.co_name))
        argument = next((each for each in _TENSOR_NAMES if each in code.co_varnames[: code.co_argcount]), "")
        self._codes.append(code)
        return self._operations.setdefault(id(code), (name, argument, sys.modules["torch"].Tensor))

    def zero3_module(self, module: Any) -> None:
        frame = _getframe(_CALLER)
        known = self.modules.get(id(module))
        model = known.model if known else self._learn(frame.f_locals["self"].module, "zero3")
        if "backward" in frame.f_code.co_name:
            if model.is_in_forward:  # the first tells that the pass is whole, and the rest would add nothing
                model.is_in_forward = False
                self._opened().add(wire.BACKWARD, model.name, 0, 0, 0, model.passes, 0)
            return
        if id(module) == model.root:
            call, engine = _above(frame, "_call_impl", "kwargs"), _above(frame, "forward", "self", "/deepspeed/")
            steps = vars(engine["self"]).get("global_steps", -1) if engine else -1
            self._begin_pass(model, call.get("args", call.get("input", ())), call.get("kwargs", {}), steps)
        if known := known or self.modules.get(id(module)):
            self._enter(known)

    def fsdp_module(self, _state: Any, module: Any, args: Any, kwargs: Any) -> None:
        if id(module) not in self.modules:
            self._learn(module, "fsdp" if _getframe(_CALLER).f_globals["__name__"] == imports.FSDP else "fsdp2")
        known = self.modules[id(module)]
        if id(module) == known.model.root:
            self._begin_pass(known.model, args, kwargs, -1)
        self._enter(known)

    def _learn(self, root: Any, kind: str) -> _Model:
        if id(root) not in self.modules:
            self._models_seen += 1
            ring, (indexes, described) = self._opened(), outline.modules(root)
            model = _Model(ring, ring.name("model", kind, self._models_seen, *described), root)
            self.modules.update({key: _Module(model, index) for key, index in indexes.items()})
            weakref.finalize(root, self._forget, model).atexit = False
        return self.modules[id(root)].model

    def _forget(self, model: _Model) -> None:
        self.modules = {key: known for key, known in self.modules.items() if known.model is not model}

    def _begin_pass(self, model: _Model, args: Any, kwargs: Any, steps: int) -> None:
        ring = self._opened()
        model.passes += 1
        model.is_in_forward = True
        self._batches += 1
        ring.keep_batch(self._batches, outline.batch(model.parameters, args, kwargs))
        ring.add(wire.PASS, model.name, self._batches, 0, 0, model.passes, steps)

    def _enter(self, known: _Module) -> None:
        model = known.model
        site, frame, distance = self._site(_getframe(_CALLER + 1), _MAX_FRAMES)
        record = wire.EVENT.pack(wire.FORWARD, model.name, known.index, site, (frame and frame.f_lineno) or 0)
        model.ring.add_again(record, model.passes)
        if frame and known.index:
            known.code, known.instruction, known.depth = frame.f_code, frame.f_lasti, _CALLER - 1 + distance
            known.record = record


def _above(frame: FrameType | None, function: str, variable: str, folder: str = "") -> dict[str, Any]:
    """The variables of the nearest such frame. Its arguments live for as long as it does anyway."""
    while frame is not None:
        code = frame.f_code
        if (
            code.co_name == function
            and folder in code.co_filename
            and variable in (*code.co_varnames, *code.co_cellvars)
        ):
            return frame.f_locals
        frame = frame.f_back
    return {}


_recorder = _Recorder()
_is_traced: Callable[[], bool] = bool
os.register_at_fork(after_in_child=_recorder.reset)


def _give_up(error: Exception) -> None:
    if is_the_jobs(error):
        raise error
    _recorder.broken = True


# While torch.compile traces one of these hooks, it reads the first test as true, and so sees nothing of ours. The
# first two spell their arguments out, since passing them on with stars would cost as much as the note.


def _noting_a_collective(original: Callable[..., Any]) -> Callable[..., Any]:
    def recorded(group: Any) -> Any:
        if not _is_traced() and not _recorder.broken:
            try:
                _recorder.collective(group)
            except Exception as error:
                _give_up(error)
        return original(group)

    return _in_place_of(original, recorded)


def _noting_a_zero3_module(original: Callable[..., Any]) -> Callable[..., Any]:
    def recorded(self: Any, sub_module: Any) -> Any:
        if not _is_traced() and not _recorder.broken:
            try:
                known = _recorder.modules.get(id(sub_module))
                if known is None or known.code is None:
                    _recorder.zero3_module(sub_module)
                elif (model := known.model).is_in_forward:  # or else it is backward, or recomputed there
                    try:
                        frame = _getframe(known.depth)
                    except ValueError:
                        frame = None
                    if frame and frame.f_code is known.code and frame.f_lasti == known.instruction:
                        model.ring.add_again(known.record, model.passes)
                    else:
                        _recorder.zero3_module(sub_module)
            except Exception as error:
                _give_up(error)
        return original(self, sub_module)

    return _in_place_of(original, recorded)


def _in_place_of(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """Raises unless every call of the one is a call of the other."""
    theirs, ours = (
        [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]
        for function in (original, hook)
    )
    if theirs != ours:
        raise TypeError(theirs)
    return functools.wraps(original)(hook)


def _hook(owner: Any, name: str, note: Callable[..., None]) -> None:
    """For a function that is called seldom, with whatever arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if not _is_traced() and not _recorder.broken:
            try:
                note(*args, **kwargs)
            except Exception as error:
                _give_up(error)
        return original(*args, **kwargs)

    setattr(owner, name, recorded)


def _hook_the_collectives(c10d: Any) -> None:
    """Each begins by asking _CHECK. So does get_rank(), far more often, and so only they get the name of our hook."""
    setattr(c10d, _CHECK_AND_RECORD, _noting_a_collective(getattr(c10d, _CHECK)))
    for name, function in list(vars(c10d).items()):
        if _COLLECTIVE.fullmatch(name) and isinstance(function, FunctionType):
            function = inspect.unwrap(function)
            if function.__globals__ is vars(c10d):
                names = tuple(_CHECK_AND_RECORD if each == _CHECK else each for each in function.__code__.co_names)
                function.__code__ = function.__code__.replace(co_names=names)


def _hide_from_the_compiler() -> None:
    """Or it would compile our hook, and what that calls, whenever it runs between two graphs."""
    global _is_traced
    try:
        dynamo = sys.modules[imports.DYNAMO]
        _is_traced = sys.modules["torch"].compiler.is_dynamo_compiling
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{__package__}.")]
        ours = [each for module in modules for each in vars(module).values() if _is_defined_in(module, each)]
        ours += [method for each in ours if isinstance(each, type) for method in vars(each).values()]
        functions = (getattr(each, "fget", each) for each in ours)
        codes = [each.__code__ for each in functions if isinstance(each, FunctionType)]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            dynamo.skip_code(code)
        if hasattr(dynamo, "FrameExecStrategy"):  # which can also leave out the standard library's code beneath ours
            nothing = dynamo.FrameExecStrategy(dynamo.FrameAction.SKIP, dynamo.FrameAction.SKIP)
            for note in (_Recorder.collective, _Recorder.zero3_module, _Recorder.fsdp_module, _Recorder.joining):
                dynamo.set_code_exec_strategy(note.__code__, nothing)
    except Exception:
        _recorder.broken = True


def _is_defined_in(module: ModuleType, member: object) -> bool:
    return isinstance(member, (type, FunctionType)) and member.__module__ == module.__name__


def attach(name: str, share: Callable[[Descriptor | None], None]) -> None:
    """To a module that the job has just imported."""
    module, _recorder.share = sys.modules[name], share
    if name == imports.C10D:
        if hasattr(module, _BEFORE_JOINING):
            _hook(module, _BEFORE_JOINING, _recorder.joining)
        _hook_the_collectives(module)
    elif name == imports.ZERO3:
        coordinator = module.PartitionedParameterCoordinator
        coordinator.trace_prologue = _noting_a_zero3_module(coordinator.trace_prologue)
    elif name == imports.FSDP:
        _hook(module, "_root_pre_forward", _recorder.fsdp_module)
    elif name in imports.FSDP2:
        _hook(module.FSDPState, "_root_pre_forward", _recorder.fsdp_module)
    else:
        _hide_from_the_compiler()
