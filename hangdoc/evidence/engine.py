"""The processes of an inference engine. They set no RANK, and are known by their titles."""

from __future__ import annotations

import re

from msgspec import Struct

# vLLM's prefix can be set. Only a title of this form is kept, since any other may hold anything.
TITLE = re.compile(r"(?!ray::)[\w-]{1,32}::(Worker|EngineCore|scheduler)(_[A-Z_]{2,8}\d{1,4}){0,8}")
CORE = "engine core"  # the id of vLLM's scheduler, which is no rank where it has workers


class EngineState(Struct, omit_defaults=True):
    """Of one process, in one sample."""

    title: str
    in_hand: bool = False  # a request or an update, or its start
    step: int | None = None  # the number of its step or call
    step_seconds: float = 0.0  # since that number was first seen
    limit_seconds: float | None = None  # after which the engine gives up on a step


def is_a_core(title: str) -> bool:
    return "::EngineCore" in title
