"""A job's command line, YAML and DeepSpeed JSON. Only the keys listed here are kept, and no text of theirs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.evidence.config import DeepSpeedFile, JsonLine, Options, Setting

_KEPT = frozenset(
    {"ddp_find_unused_parameters", "use_reentrant_gc", "disable_gradient_checkpointing", "predict_with_generate"}
    | {"max_steps", "streaming", "dataloader_drop_last", "zero_stage"}
    | {"fsdp_transformer_layer_cls_to_wrap", "deepspeed", "ddp_timeout", "report_to", "use_swanlab"}
    | {"dataloader_num_workers", "dataloader_prefetch_factor", "dataloader_persistent_workers"}
    | {"preprocessing_num_workers"}
)
# Under any other heading, a key of the same name means something else.
_SECTIONS = frozenset({"deepspeed_config", "fsdp_config"})
_YAML_KEY = re.compile(r"""( *)["']?([A-Za-z_][\w-]*)["']? *:(?:\s+(.*))?""")
_YAML_SCALAR = re.compile(r""""([^"]*)"|'([^']*)'|(.*?)(?:(?:^|\s+)#.*)?$""")
_OPTION = re.compile(r"(--)?([A-Za-z_][\w.-]*)(?:=(.*))?", re.DOTALL)
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off", "none", "null"), False)
_ZERO_SECTION = re.compile(r'\s*"zero_optimization"\s*:\s*\{\s*')
_JSON_KEY = re.compile(r'([ \t]*)"')
_STAGE = re.compile(r'([ \t]*)"stage"\s*:\s*3\s*(,?)\s*')
_CLASS = re.compile(r"[A-Za-z_][\w.]{0,200}", re.ASCII)


@dataclass(frozen=True)
class Given:
    """Its text is for finding further files, and never enters a snapshot."""

    text: str
    line: int | None = None
    indent: int = 0
    lines: int = 1


def command_line(arguments: list[str]) -> dict[str, Given]:
    """`--key value`, `--key=value`, a bare `--flag`, and OmegaConf's `key=value`. The last one counts."""
    found = {}
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        option = _OPTION.fullmatch(argument)
        if option and (option[1] or option[3] is not None):
            text = option[3] if option[3] is not None else "true" if following.startswith("--") else following
            found[option[2].replace("-", "_")] = Given(text)
    return found


def yaml_keys(text: str) -> dict[str, Given]:
    """Those that have a line of their own, at the top or directly in a known section."""
    return dict(_yaml_keys(text))


def _yaml_keys(text: str) -> Iterator[tuple[str, Given]]:
    section, depth, lines = "", 0, text.split("\n")
    for number, line in enumerate(lines, 1):
        if not (key := _YAML_KEY.fullmatch(line.rstrip())):
            continue
        indent, scalar = len(key[1]), _YAML_SCALAR.match(key[3] or "")
        section, depth = (section, depth or indent) if indent else (key[2], 0)
        if scalar and (not indent or (section in _SECTIONS and indent == depth)):
            yield key[2], Given(scalar[scalar.lastindex or 0], number, indent, _span(lines, number, indent))


def _span(lines: list[str], first: int, indent: int) -> int:
    """A value goes on in the lines that are indented further, and a list's items need not be."""
    last = first
    for number in range(first + 1, len(lines) + 1):
        text = lines[number - 1].lstrip(" ")
        if text.strip() and not text.startswith("#"):
            depth = len(lines[number - 1]) - len(text)
            if depth < indent or (depth == indent and not text.startswith(("- ", "]", "}"))):
                break
            last = number
    return last - first + 1


def options(given: dict[str, Given], file: str | None, in_file: dict[str, Given]) -> Options:
    """`given` is the command line, which overrides the file."""
    kept = {key: each for key, each in (in_file | given).items() if key in _KEPT}
    first = min((each.line for each in in_file.values() if each.line and not each.indent), default=None)
    settings = {key: Setting(_value(each.text), each.line, each.indent, each.lines) for key, each in kept.items()}
    return Options(file, first, settings)


def _value(text: str) -> bool | int | None:
    return int(text) if re.fullmatch(r"-?[0-9]{1,12}", text) else _FLAGS.get(text.lower())


def deepspeed_file(file: str, text: str) -> DeepSpeedFile | None:
    """None unless it is plain JSON with a ZeRO section."""
    try:
        zero = json.loads(text)["zero_optimization"]
        leaf = zero.get("leaf_module")
        classes = (leaf or {}).get("classes", [])
        names = [name for name in ([classes] if isinstance(classes, str) else classes) if _CLASS.fullmatch(name)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    found = DeepSpeedFile(file, leaf_classes=names if "leaf_module" in zero else None)
    lines = text.split("\n")
    for number, line in enumerate(lines[1:], 2):
        if _ZERO_SECTION.fullmatch(lines[number - 2]) and (key := _JSON_KEY.match(line)):
            found.first_zero_key = JsonLine(number, key[1])
        if (stage := _STAGE.fullmatch(line)) and zero.get("stage") == 3 and text.count('"stage"') == 1:
            found.stage = JsonLine(number, stage[1], bool(stage[2]))
    return found
