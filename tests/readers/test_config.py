"""A job's command line, YAML and DeepSpeed JSON."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hangdoc.diagnose.fixes.config.settings import setting_fix
from hangdoc.diagnose.model.result import Fix
from hangdoc.evidence.config import JsonLine, Setting
from hangdoc.readers import config

YAML = """\
# max_steps: 1
---
deepspeed: "my configs/z3.json"  # choices: [a, b]
max_steps: 500 # was 100
streaming: True\r
use_reentrant_gc: ${oc.env:GC}
hf_hub_token: hf_secret
lr_scheduler_kwargs:
  max_steps: 7
deepspeed_config:
    zero_stage: 3
    nested:
        max_steps: 9
"""


def settings(arguments="", text=YAML):
    return config.options(config.command_line(arguments.split()), "a.yaml", config.yaml_keys(text))


def test_only_listed_keys_are_kept_each_with_its_place():
    found = settings()
    assert found.first_line == 3
    assert found.settings == {
        "deepspeed": Setting(None, 3),
        "max_steps": Setting(500, 4),
        "streaming": Setting(True, 5),
        "use_reentrant_gc": Setting(None, 6),
        "zero_stage": Setting(3, 11, 4),
    }
    assert config.yaml_keys(YAML)["deepspeed"].text == "my configs/z3.json"


@pytest.mark.parametrize("arguments", ["max_steps=8", "--max_steps 8", "--max-steps=8", "--max_steps 1 max_steps=8"])
def test_the_command_line_overrides_the_file(arguments):
    assert settings(f"train.py a.yaml {arguments}").settings["max_steps"] == Setting(8)


def test_a_bare_flag_is_true_and_text_is_dropped():
    found = settings("--streaming --max_steps hf_secret --dataloader_drop_last", "").settings
    assert found == {"streaming": Setting(True), "max_steps": Setting(), "dataloader_drop_last": Setting(True)}


@pytest.mark.parametrize(
    ("value", "lines"),
    [("\n- wandb\n# or\n- mlflow\n\n# next", 4), ("\n  - wandb", 2), (" [\n  wandb,\n]", 3), (" wandb\n  # or not", 1)],
)
def test_a_value_may_go_on_below_its_key(value, lines):
    assert settings(text=f"report_to:{value}\nmax_steps: 1").settings["report_to"].lines == lines


def fixed(text, key):
    """The file with hangdoc's edit that sets the key to 2, or None if the fix has no edit."""
    fix, lines = setting_fix(Fix("", "", ""), settings(text=text), {key: 2}), text.split("\n")
    for edit in fix.edits:
        lines[edit.line - 1 : edit.line - 1 + edit.replaces] = edit.lines
    assert fix.edits or fix.example in ([f"--{key} 2"], [f"{key}: 2"])
    return "\n".join(lines) if fix.edits else None


@pytest.mark.parametrize(
    ("text", "after"),
    [
        ("max_steps:\n  # why\n  7\nb: 1", "max_steps: 2\nb: 1"),
        ("a: &n 7\nb: 1\nmax_steps: *n\nc: *n", "a: &n 7\nb: 1\nmax_steps: 2\nc: *n"),
        ("max_steps: &unused 7\n", "max_steps: 2\n"),
        ("a: &a {max_steps: 1}\nmax_steps: 7\n<<: *a", "a: &a {max_steps: 1}\nmax_steps: 2\n<<: *a"),
        (
            "max_steps: 7\nb: |\n  max_steps: 1\nc: 'x\nmax_steps: 1'",
            "max_steps: 2\nb: |\n  max_steps: 1\nc: 'x\nmax_steps: 1'",
        ),
        ("{max_steps: 7, b: 1}", None),
        ("{\n  max_steps: 7,\n  b: 1\n}", None),
        ("fsdp_config: {max_steps: 7, b: 1}", None),
        ("a: 1\nmax_steps: &n 7\nsave_steps: *n", None),
        ("a: &a\n  max_steps: 7\nb: &b\n  max_steps: 1\n<<: [*a, *b]", None),
        ("a: &a\n  max_steps: 7\nfsdp_config: *a", None),
        ("fsdp_config: &a\n  max_steps: 7\nb: *a", None),
        ("? max_steps\n: 7", None),
        ("a: 1\u2028max_steps: 7\nb: 1", None),
    ],
)
def test_a_value_is_read_in_any_form_and_edited_only_where_its_lines_are_its_own(text, after):
    assert settings(text=text).settings["max_steps"].value == 7
    assert fixed(text, "max_steps") == after


VALUES = ["7", "", "&n 7", "*n", "\n 7", "[a,\n b]", "\n- a\n# b\n- &n c", "\n- *n\n", "|\n a\n # b\n", "|", '"a\n #b"']
VALUES += ["&n {max_steps: 1}", "&n\n a: 1", "\n ? a", "\n a:\n  - []", "\n-", "a\n b # c", "!!str", "&n\n- a"]


@given(st.dictionaries(st.sampled_from(["a", "max_steps", "b", "<<"]), st.sampled_from(VALUES)), st.booleans())
def test_an_edit_changes_its_key_and_nothing_else(entries, in_a_section):
    text = "\n".join(f"{key}: {value}" for key, value in entries.items())
    text = "fsdp_config:" + f"\n{text}".replace("\n", "\n  ") + "\nz: 1" if in_a_section else text
    try:
        expected = yaml.safe_load(text)
    except yaml.YAMLError:
        return
    if (after := fixed(text, "max_steps")) is not None:
        section = expected.get("fsdp_config") or {}
        (section if "max_steps" in section else expected)["max_steps"] = 2
        assert yaml.safe_load(after) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "- max_steps: 1",
        "max_steps: 1\n b: [",
        "max_steps: *a",
        "a: \0",
        'a: "\\UFFFFFFFF"',
        "a: 1\n---\n",
        "[" * 100_000,
    ],
    ids=range(8),
)
def test_other_text_has_no_keys(text):
    assert config.yaml_keys(text) == {}


def test_aliases_are_not_expanded():
    bomb = "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(40))
    assert settings(text=f"a0: &a0 {{max_steps: 7, <<: *a0}}\n{bomb}<<: *a40").settings == {"max_steps": Setting(7)}


def test_lines_of_a_deepspeed_file():
    zero = {"overlap_comm": True, "leaf_module": {"classes": "a.Block"}, "stage": 3}
    found = config.deepspeed_file("z.json", json.dumps({"zero_optimization": zero}, indent="\t"))
    assert (found.first_zero_key, found.stage) == (JsonLine(3, "\t\t"), JsonLine(7, "\t\t", comma=False))
    assert found.leaf_classes == ["a.Block"]
    on_one_line = config.deepspeed_file("z.json", '{"zero_optimization": {"stage": 3}}')
    assert (on_one_line.first_zero_key, on_one_line.stage, on_one_line.leaf_classes) == (None, None, None)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"zero_optimization": true}', "[" * 100_000], ids=len)
def test_other_json_is_no_deepspeed_file(text):
    assert config.deepspeed_file("z.json", text) is None
