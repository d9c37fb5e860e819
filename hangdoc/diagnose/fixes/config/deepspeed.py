"""Leaf modules and the ZeRO stage, changed from outside the training code."""

from __future__ import annotations

import json
from dataclasses import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes.config import packages
from hangdoc.diagnose.fixes.config.settings import config_of, has_no_code, setting_fix, value_of
from hangdoc.diagnose.frameworks.names import is_packaged
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.evidence.config import DeepSpeedFile, Options

# A job may start further engines, for models that lack the class.
_SET_LEAVES = """\
def make_leaves(name):  # marks these modules just before DeepSpeed starts
    import importlib.machinery
    usual = importlib.machinery.SourceFileLoader.exec_module
    def exec_module(loader, module):
        usual(loader, module)
        if module.__name__ == "deepspeed":
            start = module.initialize
            def initialize(args=None, model=None, *more, **options):
                kinds = {type(each) for each in model.modules() if type(each).__name__ == name}
                if kinds:
                    module.utils.set_z3_leaf_modules(model, list(kinds))
                return start(args, model, *more, **options)
            module.initialize = initialize
    importlib.machinery.SourceFileLoader.exec_module = exec_module"""


def as_leaf(case: Case, fix: Fix, kind: str, leaves: list[str]) -> Fix | None:
    """None for a user who can add the call to their own script. `leaves` are the classes that are leaves now."""
    own = _own_file(case)
    if own and config_of(case).reads_leaf_key:
        if kind not in (own.leaf_classes or []):
            return _leaf_key(fix, own, kind, leaves)
        if own.changed_since_start:
            return Fix(f"Start the job again: {own.file} has had {kind} added to its leaf modules.", "", fix.cost)
    if not has_no_code(case):
        return None
    why = 'This DeepSpeed has no "leaf_module" key.' if own and not config_of(case).reads_leaf_key else ""
    lines = [*_SET_LEAVES.split("\n"), f"make_leaves({kind!r})"]
    return packages.at_start_up(case, replace(fix, detail=why), lines)


def _leaf_key(fix: Fix, own: DeepSpeedFile, kind: str, leaves: list[str]) -> Fix:
    # The list replaces DeepSpeed's default one, so it must name what is a leaf by default too.
    classes = list(dict.fromkeys([*(own.leaf_classes or []), *leaves, kind]))
    entry = f'"classes": {json.dumps(classes)}'
    if own.leaf_classes is not None:
        return replace(fix, detail=f'In "leaf_module" of {own.file}, set:', example=[entry])
    key = f'"leaf_module": {{{entry}}},'
    if line := own.first_zero_key:
        return replace(fix, detail="", example=[], edits=[Edit(own.file, line.number, 0, [line.indent + key])])
    return replace(fix, detail=f'At the start of "zero_optimization" in {own.file}, add:', example=[key])


def as_stage_2(case: Case, fix: Fix) -> Fix:
    config = config_of(case)
    if own := _own_file(case):
        if line := own.stage:
            return replace(fix, edits=[Edit(own.file, line.number, 1, [f'{line.indent}"stage": 2{"," * line.comma}'])])
        return replace(fix, detail=f"{fix.detail} The key is in {own.file}.".strip())
    if preset := config.deepspeed_preset:
        return setting_fix(fix, config.trainer or Options(), {"deepspeed": preset.replace("3", "2")})
    if config.accelerate and value_of(config.accelerate, "zero_stage") == 3:
        return setting_fix(fix, config.accelerate, {"zero_stage": 2})
    return fix


def _own_file(case: Case) -> DeepSpeedFile | None:
    found = config_of(case).deepspeed
    return found if found and not is_packaged(found.file) else None
