"""A job's command line, YAML and DeepSpeed JSON."""

import json

import pytest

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
