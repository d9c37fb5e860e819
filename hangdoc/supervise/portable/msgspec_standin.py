"""msgspec's structs and JSON in pure Python, for the one file. `hangdoc analyze` checks them with the real one."""

from __future__ import annotations

import dataclasses
import functools
import json as _json
import math
import sys
import typing
from collections.abc import Callable
from types import SimpleNamespace, UnionType
from typing import Any, ClassVar, Literal

_SEQUENCES = (list, tuple, set, frozenset)


class MsgspecError(Exception):
    pass


class DecodeError(MsgspecError, ValueError):
    pass


class ValidationError(DecodeError):
    pass


def field(*, default_factory: Callable[[], Any]) -> Any:
    return dataclasses.field(default_factory=default_factory)


class Struct:
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    __struct_fields__: ClassVar[tuple[str, ...]]
    _omits_defaults: ClassVar[bool]
    _is_array_like: ClassVar[bool]

    def __init_subclass__(
        cls, frozen: bool = False, kw_only: bool = False, omit_defaults: bool = False, array_like: bool = False
    ) -> None:
        for name, default in list(vars(cls).items()):
            if type(default) in (list, dict, set) and not name.startswith("__"):
                setattr(cls, name, field(default_factory=default.copy))
        dataclasses.dataclass(frozen=frozen, kw_only=kw_only)(cls)
        cls.__struct_fields__ = tuple(each.name for each in dataclasses.fields(cls))
        cls._omits_defaults, cls._is_array_like = omit_defaults, array_like


def to_builtins(value: Any) -> Any:
    if isinstance(value, Struct):
        held = [(each, getattr(value, each.name)) for each in dataclasses.fields(value)]
        if value._is_array_like:
            return [to_builtins(item) for _, item in held]
        kept = ((each.name, item) for each, item in held if not (value._omits_defaults and _is_default(each, item)))
        return {name: to_builtins(item) for name, item in kept}
    if isinstance(value, dict):
        return {key: to_builtins(item) for key, item in value.items()}
    if isinstance(value, _SEQUENCES):
        return [to_builtins(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _is_default(of: dataclasses.Field[Any], value: Any) -> bool:
    default = of.default if of.default_factory is dataclasses.MISSING else of.default_factory()
    return type(value) is type(default) and bool(value == default)


@functools.cache
def _hints(struct: type) -> dict[str, Any]:
    return typing.get_type_hints(struct)


def convert(value: Any, type: Any) -> Any:
    kind, arguments = typing.get_origin(type) or type, typing.get_args(type)
    if kind is Any or (kind is Literal and value in arguments):
        return value
    if kind in (typing.Union, UnionType):
        for option in arguments:
            try:
                return convert(value, option)
            except ValidationError:
                continue
    elif kind in _SEQUENCES and isinstance(value, _SEQUENCES):
        is_fixed = kind is tuple and arguments and arguments[-1] is not ...
        types = arguments if is_fixed else (arguments[:1] or (Any,)) * len(value)
        if len(types) == len(value):
            return kind(map(convert, value, types))
    elif kind is dict and isinstance(value, dict):
        of_keys, of_items = arguments or (Any, Any)
        return {_key(key, of_keys): convert(item, of_items) for key, item in value.items()}
    elif dataclasses.is_dataclass(kind):
        return _struct(value, kind)
    elif value.__class__ is kind:
        return value
    elif kind is float and value.__class__ is int:
        return float(value)
    raise ValidationError(f"Expected {type}")


def _key(key: Any, kind: Any) -> Any:
    is_a_number = kind is int and isinstance(key, str) and key.removeprefix("-").isdecimal()
    return int(key) if is_a_number else convert(key, kind)


def _struct(value: Any, kind: Any) -> Any:
    if kind._is_array_like and isinstance(value, list | tuple):
        value = dict(zip(kind.__struct_fields__, value, strict=False))
    if not isinstance(value, dict):
        raise ValidationError(f"Expected {kind.__name__}")
    known = {name: convert(value[name], _hints(kind)[name]) for name in kind.__struct_fields__ if name in value}
    try:
        return kind(**known)
    except TypeError:
        raise ValidationError(f"A field of {kind.__name__} is missing") from None


def _encode(value: Any) -> bytes:
    return _json.dumps(to_builtins(value), ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def _decode(data: bytes | str, type: Any = Any) -> Any:
    try:
        plain = _json.loads(data)
    except ValueError:
        raise DecodeError("JSON is malformed") from None
    return convert(plain, type)


json = SimpleNamespace(encode=_encode, decode=_decode)
structs: Any = SimpleNamespace(replace=dataclasses.replace)
if __name__ == "msgspec":  # for `from msgspec.structs import replace`
    sys.modules["msgspec.structs"] = structs
