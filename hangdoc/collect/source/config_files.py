"""Follows a rank's command line to its YAML, its DeepSpeed JSON and the options of `accelerate launch`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from itertools import islice, pairwise, takewhile
from operator import eq

from hangdoc.collect.system import procfs
from hangdoc.collect.system.files import read_whole
from hangdoc.evidence import redaction
from hangdoc.evidence.config import PATCH_FILE, PATCH_FOLDER, Config, DeepSpeedFile, Options
from hangdoc.evidence.snapshot import Frame
from hangdoc.readers import config
from hangdoc.readers.config import Given

_MAX_BYTES = 1 << 18
_MAX_ANCESTORS = 3  # accelerate starts the ranks itself, or through DeepSpeed's two launchers
_CLOCK_SLACK_SECONDS = 2.0
_YAML = (".yaml", ".yml")
_PRESET = re.compile(r"zero[0-3](_offload)?")
_ACCELERATE = re.compile(r"(.*/)?(accelerate(-launch)?|accelerate[./]commands[./](launch|accelerate_cli)(\.py)?)")
_SWIFT = re.compile(r"(.*/)?(swift|megatron|swift[./]cli[./]main(\.py)?)")
_LEAF_KEY_SOURCE = "runtime/zero/leaf_module_config.py"


def read_config(pid: int, started: float, frames: Iterable[Frame]) -> Config:
    folder, arguments = procfs.link(pid, "cwd"), procfs.arguments(pid)
    environment = procfs.environment(pid) or {}
    # swift spells its YAML out as options for the ranks, so only its own command line leads to the file.
    as_typed = swift if _yaml_in(swift := _launcher(pid, _SWIFT)) else arguments
    trainer, keys = _options(pid, started, config.command_line(as_typed), _yaml_in(as_typed))
    found = Config(redaction.path(folder) if folder else None)
    found.trainer = trainer if trainer.file or trainer.settings or "output_dir" in keys else None
    found.accelerate = _accelerate(pid, started, arguments, environment)
    choices = [keys[key].text for key in ("deepspeed", "deepspeed_config") if key in keys]
    choices.append(environment.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", ""))
    files = (_deepspeed(pid, started, name) for name in choices if name.endswith(".json"))
    found.deepspeed = next(filter(None, files), None)
    found.deepspeed_preset = next(filter(_PRESET.fullmatch, choices), None)
    found.reads_leaf_key = _reads_leaf_key(pid, frames)
    found.has_patch = os.path.isfile(procfs.reach(pid, PATCH_FILE))
    on_the_path = map(os.path.basename, map(os.path.normpath, environment.get("PYTHONPATH", "").split(":")))
    found.loads_patch = found.has_patch and PATCH_FOLDER in on_the_path
    return found


def _launcher(pid: int, program: re.Pattern[str]) -> list[str]:
    """The command line of the nearest ancestor that is this program."""
    lines = (procfs.arguments(above) for above, _ in islice(procfs.lineage(pid), 1, 1 + _MAX_ANCESTORS))
    return next((arguments for arguments in lines if any(map(program.fullmatch, arguments[:3]))), [])


def _yaml_in(arguments: list[str]) -> str | None:
    """Not the value of just any option, which may name some other YAML."""
    given = config.command_line(arguments)
    named = [given[key].text for key in ("config", "config_file") if key in given]
    pairs = pairwise(arguments)
    positional = [own for before, own in pairs if "=" not in own and ("=" in before or not before.startswith("--"))]
    return next((name for name in (*named, *positional) if name.endswith(_YAML)), None)


def _options(pid: int, started: float, given: dict[str, Given], file: str | None) -> tuple[Options, dict[str, Given]]:
    if file is None or "://" in file:
        return config.options(given, None, {}), given
    shown, text, has_changed = _read(pid, started, file)
    found = config.options(given, shown, in_file := config.yaml_keys(text))
    found.changed_since_start = has_changed
    return found, in_file | given


def _accelerate(pid: int, started: float, own: list[str], environment: dict[str, str]) -> Options | None:
    if not (arguments := _launcher(pid, _ACCELERATE)):
        return None
    # What it hands on to the script is not meant for it.
    handed_on = sum(1 for _ in takewhile(bool, map(eq, reversed(arguments), reversed(own))))
    given = config.command_line(arguments[: len(arguments) - handed_on])
    cache = environment.get("XDG_CACHE_HOME") or f"{environment.get('HOME', '')}/.cache"
    default = f"{environment.get('HF_HOME') or f'{cache}/huggingface'}/accelerate/default_config.yaml"
    file = given["config_file"].text if "config_file" in given else default
    return _options(pid, started, given, file if os.path.isfile(procfs.reach(pid, file)) else None)[0]


def _deepspeed(pid: int, started: float, name: str) -> DeepSpeedFile | None:
    shown, text, has_changed = _read(pid, started, name)
    if found := config.deepspeed_file(shown, text):
        found.changed_since_start = has_changed
    return found


def _reads_leaf_key(pid: int, frames: Iterable[Frame]) -> bool:
    own = (frame for frame in frames if frame.short_file.startswith("deepspeed/"))
    top = next((frame.file.removesuffix(frame.short_file) for frame in own), None)
    return top is not None and os.path.isfile(procfs.reach(pid, f"{top}deepspeed/{_LEAF_KEY_SOURCE}"))


def _read(pid: int, started: float, name: str) -> tuple[str, str, bool]:
    """Its path as it may be shown, its text, and whether it has changed since the start."""
    data, modified = read_whole(procfs.reach(pid, name), _MAX_BYTES) or (b"", 0.0)
    text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", errors="replace"))
    return redaction.path(procfs.absolute(pid, name)), text, modified > started + _CLOCK_SLACK_SECONDS
