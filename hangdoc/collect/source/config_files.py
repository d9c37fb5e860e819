"""Follows a rank's command line to its YAML, its DeepSpeed JSON and the options of `accelerate launch`."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable
from itertools import pairwise, takewhile
from operator import eq

from hangdoc.collect.system import procfs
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
    folder, arguments = procfs.link(pid, "cwd"), _arguments(pid)
    environment = procfs.environment(pid) or {}
    # swift spells its YAML out as options for the ranks, so only its own command line leads to the file.
    as_typed = swift if _yaml_in(swift := _launcher(pid, _SWIFT)) else arguments
    trainer, keys = _options(pid, started, config.command_line(as_typed), _yaml_in(as_typed))
    found = Config(redaction.path(folder) if folder else None)
    found.trainer = trainer if trainer.file or trainer.settings or "output_dir" in keys else None
    found.accelerate = _accelerate(pid, started, arguments, environment)
    choices = [keys[key].text for key in ("deepspeed", "deepspeed_config") if key in keys]
    choices.append(environment.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", ""))
    found.deepspeed = next(filter(None, (_deepspeed(pid, started, name) for name in choices)), None)
    found.deepspeed_preset = next(filter(_PRESET.fullmatch, choices), None)
    found.reads_leaf_key = _reads_leaf_key(pid, frames)
    found.has_patch = os.path.isfile(procfs.reach(pid, PATCH_FILE))
    on_the_path = map(os.path.basename, map(os.path.normpath, environment.get("PYTHONPATH", "").split(":")))
    found.loads_patch = found.has_patch and PATCH_FOLDER in on_the_path
    return found


def _arguments(pid: int) -> list[str]:
    return (procfs.read(pid, "cmdline") or "").rstrip("\0").split("\0")


def _launcher(pid: int, program: re.Pattern[str]) -> list[str]:
    """The command line of the nearest ancestor that is this program."""
    for _ in range(_MAX_ANCESTORS):
        if (own := procfs.read_stat(pid)) is None or own.parent < 1:
            break
        arguments = _arguments(pid := own.parent)
        if any(map(program.fullmatch, arguments[:3])):
            return arguments
    return []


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
    in_file = config.yaml_keys(_text(pid, file) or "")
    found = config.options(given, _shown(pid, file), in_file)
    found.changed_since_start = _has_changed(pid, started, file)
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
    text = _text(pid, name) if name.endswith(".json") else None
    if found := config.deepspeed_file(_shown(pid, name), text) if text else None:
        found.changed_since_start = _has_changed(pid, started, name)
    return found


def _has_changed(pid: int, started: float, name: str) -> bool:
    try:
        return os.stat(procfs.reach(pid, name)).st_mtime > started + _CLOCK_SLACK_SECONDS
    except (OSError, ValueError):
        return False


def _reads_leaf_key(pid: int, frames: Iterable[Frame]) -> bool:
    own = (frame for frame in frames if frame.short_file.startswith("deepspeed/"))
    top = next((frame.file.removesuffix(frame.short_file) for frame in own), None)
    return top is not None and os.path.isfile(procfs.reach(pid, f"{top}deepspeed/{_LEAF_KEY_SOURCE}"))


def _shown(pid: int, name: str) -> str:
    return redaction.path(os.path.normpath(os.path.join(procfs.link(pid, "cwd") or "", name)))


def _text(pid: int, name: str) -> str | None:
    """Never of a pipe or a device: reading one would take the job's data."""
    try:
        status = os.stat(path := procfs.reach(pid, name))
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
            return None
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_BYTES)
    except (OSError, ValueError):
        return None
