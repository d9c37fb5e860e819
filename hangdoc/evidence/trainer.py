"""A framework that runs the training loop, and the user's functions that it calls."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from hangdoc.evidence.values import Value

TrainerKind = Literal["lightning", "transformers"]


class Hook(Struct, omit_defaults=True):
    """A method of a callback, a module or a trainer, or a function such as a reward."""

    file: str
    line: int  # its first
    owner: int | None = None  # its `self`: an index in Trainer.owners


class Trainer(Struct, omit_defaults=True):
    kind: TrainerKind
    steps: int  # its global_step
    epochs: int = 0  # that Lightning has completed
    flags: list[str] = []  # those that steer its loop and are set, such as should_stop
    unread: list[str] = []  # those that hold a tensor
    due: list[str] = []  # the flags that it sets by itself at this step
    averaged: list[str] = []  # the hook of each metric that Lightning is to average over the ranks
    hooks: list[Hook] = []
    owners: list[Value] = []
    given: dict[str, Value] = {}  # what it passes to every hook, by the framework's own names
