"""The config of real processes that have the command lines of the tools."""

import os
import shlex
import sys
import time
from contextlib import contextmanager

import msgspec

from hangdoc.collect.source.config_files import read_config
from hangdoc.evidence.config import Options, Setting
from hangdoc.evidence.snapshot import Frame
from tests.support.jobs import started

ZERO3 = '{\n  "zero_optimization": {\n    "stage": 3\n  },\n  "wandb": {"key": "hush"}\n}'


@contextmanager
def rank(folder, *arguments, launcher=(), env=None):
    (folder / "rank.py").write_text("import os; print('pid', os.getpid(), 'up', flush=True); input()")
    command = [sys.executable, "-S", "rank.py", *arguments]
    if launcher:
        (folder / launcher[0]).write_text(f"{shlex.join(command)}; exit")
    with started(["sh", *launcher] if launcher else command, folder, env) as job:
        job.wait_for("up")
        yield int(job.log.split()[1])


def test_yaml_and_its_overrides_lead_to_the_deepspeed_file(tmp_path):
    (tmp_path / "sft.yaml").write_text("deepspeed: z2.json\nmax_steps: 5\nhf_hub_token: hush\n")
    (tmp_path / "z3.json").write_text(ZERO3)
    (key := tmp_path / "deepspeed/runtime/zero/leaf_module_config.py").parent.mkdir(parents=True)
    frames = [Frame("backward", f"{tmp_path}/deepspeed/runtime/engine.py", 1, "deepspeed/runtime/engine.py")]
    with rank(tmp_path, "sft.yaml", "deepspeed=z3.json", "ms_hub_token=hush") as pid:
        found = read_config(pid, time.time(), frames)
        key.touch()
        later = read_config(pid, time.time() - 60, frames)
    assert found.trainer.file == f"{tmp_path}/sft.yaml"
    assert found.trainer.settings == {"deepspeed": Setting(), "max_steps": Setting(5, 2)}
    assert (found.trainer.changed_since_start, later.trainer.changed_since_start) == (False, True)
    assert (found.deepspeed.file, found.deepspeed.stage.number) == (f"{tmp_path}/z3.json", 3)
    assert (found.reads_leaf_key, found.deepspeed.changed_since_start) == (False, False)
    assert (later.reads_leaf_key, later.deepspeed.changed_since_start) == (True, True)
    assert b"hush" not in msgspec.json.encode(found)


def test_a_pipe_is_left_unread_and_a_patch_is_seen_to_be_loaded(tmp_path):
    os.mkfifo(tmp_path / "piped.yaml")
    (tmp_path / "hang_fix").mkdir()
    with rank(tmp_path, "--config", "piped.yaml", env={"PYTHONPATH": "/opt:hang_fix/"}) as pid:
        before = read_config(pid, time.time(), [])
        (tmp_path / "hang_fix" / "sitecustomize.py").touch()
        found = read_config(pid, time.time(), [])
    assert found.trainer == Options(f"{tmp_path}/piped.yaml")
    assert (before.has_patch, before.loads_patch, found.has_patch, found.loads_patch) == (False, False, True, True)


def test_swifts_yaml_is_named_only_on_its_own_command_line(tmp_path):
    (tmp_path / "sft.yaml").write_text("deepspeed: zero3_offload\nmax_steps: 5\n")
    spelled_out = ["--deepspeed", "zero3_offload", "--max_steps", "5", "--max_steps", "9"]
    with rank(tmp_path, *spelled_out, launcher=["swift", "sft", "sft.yaml", "--max_steps", "9"]) as pid:
        found = read_config(pid, time.time(), [])
    assert (found.deepspeed_preset, found.deepspeed) == ("zero3_offload", None)
    assert found.trainer.settings == {"deepspeed": Setting(None, 1), "max_steps": Setting(9)}


def test_accelerates_options_are_those_that_it_does_not_hand_on(tmp_path):
    (tmp_path / "a.yaml").write_text("deepspeed_config:\n  zero_stage: 3\n")
    (tmp_path / "z3.json").write_text(ZERO3)
    variables, own = {"ACCELERATE_DEEPSPEED_CONFIG_FILE": "z3.json"}, ["--config_file", "https://hush@x/own.yaml"]
    launcher = ["accelerate", "launch", "--config_file", "a.yaml", "rank.py", *own]
    with rank(tmp_path, *own, launcher=launcher, env=variables) as pid:
        found = read_config(pid, time.time(), [])
    assert found.accelerate.settings == {"zero_stage": Setting(3, 2, 2)}
    assert (found.deepspeed.file, found.trainer) == (f"{tmp_path}/z3.json", None)
