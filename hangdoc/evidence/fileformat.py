"""Snapshots as bytes.

Every released version must open, whole, in every later hangdoc. A new field with a default needs no new version. For
any other change raise VERSION, migrate the older versions here, and add a file to fixtures/formats/, whose files never
change.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Sized
from typing import TypeVar

import msgspec

from hangdoc.evidence.redaction import json_without_secrets
from hangdoc.evidence.snapshot import Rank, Snapshot
from hangdoc.evidence.zero3 import Model, Zero3State

FORMAT = "hangdoc-snapshot"
VERSION = 1
MAX_WORLD_SIZE = 10_000_000

_T = TypeVar("_T")
_F = TypeVar("_F", bound="Header")


class FormatError(ValueError):
    """The bytes are not a whole snapshot. The message completes "The file ..."."""


class NewerFormat(FormatError):
    pass


class Header(msgspec.Struct):
    format: str
    version: int


class _File(Header):
    snapshot: Snapshot


def encode(snapshot: Snapshot) -> bytes:
    document = msgspec.json.encode(_File(FORMAT, VERSION, snapshot)).decode()
    return json_without_secrets(document).encode() + b"\n"


def decode(data: bytes | bytearray) -> Snapshot:
    snapshot = opened(data, _File).snapshot
    check_references(snapshot)
    for rank in snapshot.ranks:
        admit(snapshot, rank)
    return snapshot


def opened(data: bytes | bytearray, kind: type[_F]) -> _F:
    if not data or data.isspace():
        raise FormatError("is empty")
    if f'"{FORMAT}"'.encode() not in data:
        raise FormatError("is not a hangdoc snapshot")
    try:
        file = parsed(data, kind)
    except FormatError:
        _check_version(parsed(data, Header))  # a newer format need not fit our types
        raise
    _check_version(file)
    return file


def _check_version(header: Header) -> None:
    if header.version > VERSION:
        raise NewerFormat(f"has format version {header.version}, and this hangdoc reads up to {VERSION}")


def parsed(data: bytes | bytearray, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise FormatError(f"is damaged or cut short ({error})") from None


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise FormatError(f"is damaged ({fault})")


def check_references(snapshot: Snapshot) -> None:
    """After this and `admit`, a diagnosis may follow every key and index without checking it."""
    _require(snapshot.ranks, "it holds no rank")
    _require(len({rank.id for rank in snapshot.ranks}) == len(snapshot.ranks), "two ranks have one id")
    _require((snapshot.world_size or 0) <= MAX_WORLD_SIZE, "its world is too large")
    ids = {rank.id for rank in snapshot.ranks}
    for crowd in snapshot.crowds:
        is_whole = len(crowd.ranks) == len(crowd.hosts) == len(crowd.pids)
        _require(is_whole and crowd.spokesmen and ids.issuperset(crowd.spokesmen), "a list of ranks is incomplete")
    _require(all(_has_sites(snapshot, route.sites) for route in snapshot.routes.values()), "a call site is absent")
    for model in snapshot.models.values():
        _require(model.modules and model.modules[0].parent is None, "a model has no root")
        for index, module in enumerate(model.modules[1:], 1):
            _require(module.parent is not None and 0 <= module.parent < index, "a module has no parent")


def admit(snapshot: Snapshot, rank: Rank) -> None:
    """Checks a rank that was read, and gives it what an older hangdoc did not save."""
    _check_rank(snapshot, rank)
    for thread in (thread for sample in rank.samples for thread in sample.threads):
        if thread.locals_digest and not thread.frame_digests:
            # Which frame changed is not known, so a change counts for all of them.
            thread.frame_digests = [zlib.crc32(thread.locals_digest.encode())] * len(snapshot.stacks[thread.stack])


def _check_rank(snapshot: Snapshot, rank: Rank) -> None:
    if history := rank.history:
        _require(_has_sites(snapshot, [call.site for call in history.calls]), "a call site is absent")
        known = (each.route in snapshot.routes and each.model in snapshot.models for each in history.passes)
        _require(all(known), "a recorded pass is absent")
    for sample in rank.samples:
        for thread in sample.threads:
            _require(thread.stack in snapshot.stacks, f"a stack of rank {rank.id} is absent")
            _require(_are_indices(thread.locals, snapshot.stacks[thread.stack]), f"rank {rank.id} has stray locals")
    for tick in rank.profile:
        _require(tick.stack is None or snapshot.stacks.get(tick.stack), f"a stack of rank {rank.id} is absent")
    for state in rank.zero3:
        _require(state.model in snapshot.models, f"the model of rank {rank.id} is absent")
        _require(_fits(state, snapshot.models[state.model]), f"rank {rank.id} does not fit its model")


def _are_indices(numbers: Collection[int], of: Sized) -> bool:
    return not numbers or (min(numbers) >= 0 and max(numbers) < len(of))


def _has_sites(snapshot: Snapshot, sites: list[int | None]) -> bool:
    return _are_indices([site for site in sites if site is not None], snapshot.sites)


def _fits(state: Zero3State, model: Model) -> bool:
    named = [*state.order, *state.gradients, state.entering or 0]
    return len(state.pending) == len(model.modules) and state.entered >= 0 and _are_indices(named, model.modules)
