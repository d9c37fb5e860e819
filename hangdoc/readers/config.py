"""A job's command line, YAML and DeepSpeed JSON. Only the keys listed here are kept, and no text of theirs."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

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
# YAML counts these as the end of a line, and a patch does not.
_ODD_BREAK = re.compile(r"\r(?!\n)|[\x85\u2028\u2029]")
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
    line: int | None = None  # None where a fix goes on the command line: it is given there, or its lines must stay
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
    """Those at the top, or directly in a known section. None of a file that the job could not load either."""
    try:
        document = _Document(text)
        return dict(document.keys(document.get_single_node(), is_shared=bool(_ODD_BREAK.search(text))))
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        return {}


class _Document(yaml.SafeLoader):
    """Composed only: nothing is constructed, and no alias is expanded."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._lines = text.split("\n")
        # Of the nodes that an alias uses: where each begins, and the id of what it holds.
        self._shared_lines: set[int] = set()
        self._shared_values: set[int] = set()
        self._seen: set[tuple[int, bool]] = set()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self._shared_lines.add(node.start_mark.line)
            self._shared_values.add(id(node.value))
            node = copy.copy(node)  # which ends where the alias stands, and not where its anchor does
            node.end_mark, node.flow_style = event.end_mark, True
        return node

    def keys(self, node: Any, is_shared: bool, is_top: bool = True) -> Iterator[tuple[str, Given]]:
        """Of a name that comes twice, the later counts. A mapping is read once, however often it is merged."""
        if not isinstance(node, yaml.MappingNode) or (id(node.value), is_top) in self._seen:
            return
        self._seen.add((id(node.value), is_top))
        is_shared = is_shared or bool(node.flow_style) or id(node.value) in self._shared_values
        pairs = [(key, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
        for merged in (value for key, value in pairs if key.tag.endswith(":merge")):
            bases = merged.value if isinstance(merged, yaml.SequenceNode) else [merged]
            for found in reversed([dict(self.keys(base, True, is_top)) for base in bases]):  # the first counts
                yield from found.items()
        for key, value in pairs:
            text = value.value if isinstance(value, yaml.ScalarNode) else ""
            yield key.value, Given(text) if is_shared else self._placed(text, key, value)
            if is_top and key.value in _SECTIONS:
                yield from self.keys(value, is_shared, is_top=False)

    def _placed(self, text: str, key: yaml.Node, last: Any) -> Given:
        """With its lines only if they hold nothing else, and no anchor that is used."""
        while isinstance(last, yaml.CollectionNode) and last.value and not last.flow_style:  # it ends at the next key
            last = last.value[-1][1] if isinstance(last, yaml.MappingNode) else last.value[-1]
        lines = range(key.start_mark.line, last.end_mark.line + self._follows_text(last.end_mark))
        if self._follows_text(key.start_mark) or not self._shared_lines.isdisjoint(lines):
            return Given(text)
        return Given(text, lines.start + 1, key.start_mark.column, len(lines))

    def _follows_text(self, mark: Any) -> bool:
        return bool(self._lines[mark.line][: mark.column].strip(" "))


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
