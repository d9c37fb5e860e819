"""The few settings of a job that bear on a fix, and where each one stands. Values are only flags and numbers."""

from __future__ import annotations

from msgspec import Struct

# Beneath the job's working folder: the patch that changes a package from outside.
PATCH_FOLDER = "hang_fix"
PATCH_FILE = f"{PATCH_FOLDER}/sitecustomize.py"


class Setting(Struct, frozen=True, omit_defaults=True):
    value: bool | int | None = None  # None: it is given, as something else
    line: int | None = None  # None: on the command line, or on lines that no edit may replace
    indent: int = 0
    lines: int = 1  # a list may go on below its key


class Options(Struct, omit_defaults=True):
    """Of one program."""

    file: str | None = None  # its YAML
    first_line: int | None = None  # of a top-level key, before which another can go
    settings: dict[str, Setting] = {}
    changed_since_start: bool = False


class JsonLine(Struct, frozen=True, omit_defaults=True):
    number: int
    indent: str
    comma: bool = False


class DeepSpeedFile(Struct, omit_defaults=True):
    file: str
    changed_since_start: bool = False
    # These two only where the layout lets whole lines be changed.
    first_zero_key: JsonLine | None = None
    stage: JsonLine | None = None
    leaf_classes: list[str] | None = None  # None without a "leaf_module"


class Config(Struct, omit_defaults=True):
    folder: str | None = None  # the working one
    trainer: Options | None = None  # of LLaMA-Factory, swift, or a script that parses a Trainer's options
    accelerate: Options | None = None  # of `accelerate launch`
    deepspeed: DeepSpeedFile | None = None
    deepspeed_preset: str | None = None  # swift's name for a file of its own, such as zero3
    reads_leaf_key: bool = False  # this DeepSpeed knows "leaf_module"; older ones refuse it
    has_patch: bool = False  # PATCH_FILE exists
    loads_patch: bool = False  # and the job was started with its folder on PYTHONPATH
