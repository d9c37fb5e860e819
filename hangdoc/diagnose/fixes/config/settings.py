"""What the job's config says, and the fix that changes a key where the user gave it."""

from __future__ import annotations

from dataclasses import replace

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.fixes.edits import merged
from hangdoc.diagnose.frameworks.names import OPTION_PARSERS, RUNS_FROM_A_CONFIG, is_packaged, training_tool
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.model.roles import Role
from hangdoc.evidence.config import Config, Options

Values = dict[str, bool | int | str]
_AS_AN_OPTION = "On the job's command line, give:"


@once_per_case
def config_of(case: Case) -> Config:
    return next((rank.config for rank in case.snapshot.ranks if rank.config), Config())


@once_per_case
def tool_of(case: Case) -> str | None:
    frames = (frame for rank in case.one_of_each_group for frame in rank.frames)
    return next((training_tool(frame) for frame in frames if RUNS_FROM_A_CONFIG.match(frame.short_file)), None)


def has_no_code(case: Case) -> bool:
    """A tool runs the training, or nothing on the stacks is a file of the user's."""
    frames = (frame for rank in case.one_of_each_group for frame in rank.frames if frameworks.is_user_code(frame))
    return bool(tool_of(case)) or (bool(case.readable) and all(is_packaged(frame.file) for frame in frames))


def trainer_options(case: Case) -> Options | None:
    """None unless the job takes the Trainer's arguments as options. A script with its own would refuse ours."""
    given = config_of(case).trainer
    if tool_of(case):
        return given or Options()
    is_parsed = given and case.code.own_calls(*OPTION_PARSERS)
    # An installed program of another kind has other keys.
    uses_a_trainer = any(Role.TRAINER_LOOP in rank.roles for rank in case.one_of_each_group)
    return given if is_parsed or (uses_a_trainer and has_no_code(case)) else None


def value_of(options: Options | None, key: str) -> bool | int | None:
    return options.settings[key].value if options and key in options.settings else None


def trainer_fixes(case: Case, fix: Fix, values: Values) -> list[Fix]:
    """Sets those that are not set yet. No fix if the job runs with them all, or takes no such options."""
    if (options := trainer_options(case)) is None:
        return []
    lacking = {key: value for key, value in values.items() if value_of(options, key) != _as_read(value)}
    if lacking:
        return [setting_fix(fix, options, lacking, overrides_by_key=tool_of(case) == "llamafactory")]
    if options.changed_since_start and all(options.settings[key].line for key in values):
        return [
            Fix(f"Start the job again: {options.file} has changed, and now sets {', '.join(values)}.", "", fix.cost)
        ]
    return []


def _as_read(value: bool | int | str) -> bool | int | str:
    return False if value in ("none", "null") else value


def setting_fix(fix: Fix, options: Options, values: Values, overrides_by_key: bool = False) -> Fix:
    """`overrides_by_key`: after a YAML, the command line takes `key=value` and no `--key`."""
    texts = {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in values.items()}
    overridden = [key for key in texts if key in options.settings and not options.settings[key].line]
    in_file = [key for key in texts if key not in overridden] if options.file and not is_packaged(options.file) else []
    edits = {key: edit for key in in_file if (edit := _edit(options, key, texts[key]))}
    told, example = [fix.detail], [f"{key}: {texts[key]}" for key in in_file if key not in edits]
    if example:
        told.append(f"Set this in {options.file}.")
    form = "{}={}" if overrides_by_key and options.file else "--{} {}"
    if rest := [form.format(key, text) for key, text in texts.items() if key not in in_file]:
        told.append("The last line goes on the job's command line." if in_file else _AS_AN_OPTION)
        example.append(" ".join(rest))
    return replace(fix, detail=" ".join(filter(None, told)), edits=merged([*edits.values()]), example=example)


def is_an_option(fix: Fix) -> bool:
    return fix.detail.endswith(_AS_AN_OPTION)


def _edit(options: Options, key: str, text: str) -> Edit | None:
    assert options.file
    if (given := options.settings.get(key)) and given.line:
        return Edit(options.file, given.line, given.lines, [f"{' ' * given.indent}{key}: {text}"])
    return Edit(options.file, options.first_line, 0, [f"{key}: {text}"]) if options.first_line else None
