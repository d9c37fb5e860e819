"""Users with no code of their own: recordings moved into a package, and constructed snapshots."""

import subprocess
import sys

import pytest
from msgspec.structs import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes.config.packages import kept_outside
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.source.bindings import way_into_model
from hangdoc.evidence import fileformat
from hangdoc.evidence.config import Options, Setting
from hangdoc.evidence.lifecycle import Life
from hangdoc.evidence.snapshot import Frame, Snapshot, SourceFile
from hangdoc.evidence.values import Value
from tests.support.configs import configured, fixes, written, yaml
from tests.support.constructed import (
    MODULE_CALL,
    SCRIPT,
    c10d,
    divergence,
    job,
    library,
    own,
    recorded,
    report_of,
    tensor,
)


def moved(name, package="swift/cli", **config):
    """A recording or a snapshot, as if its script were a part of that package."""
    top, data = "/env/site-packages/", fileformat.encode(recorded(name) if isinstance(name, str) else name)
    snapshot = fileformat.decode(data.replace(b"/job", (top + package).encode()))
    for frames in snapshot.stacks.values():
        frames[:] = [replace(f, short_file=f.file.removeprefix(top)) if top in f.file else f for f in frames]
    return configured(snapshot, **config)


def test_stage_2_goes_where_the_stage_was_given():
    assert fixes(moved("speech", deepspeed_preset="zero3_offload"))[-1]["detail"].endswith("--deepspeed zero2_offload")
    in_yaml = moved("speech", deepspeed_preset="zero3", trainer=yaml(deepspeed=Setting(None, 4)))
    assert written(fixes(in_yaml)[-1]) == [("/job/t.yaml", 4, 1, ["deepspeed: zero2"])]
    accelerate = Options("/job/a.yaml", 1, {"zero_stage": Setting(3, 4, 2)})
    assert written(fixes(moved("speech", accelerate=accelerate))[-1]) == [("/job/a.yaml", 4, 1, ["  zero_stage: 2"])]


def test_setting_made_since_the_start_needs_only_a_restart():
    edited = replace(yaml(ddp_find_unused_parameters=Setting(True, 3)), changed_since_start=True)
    assert fixes(moved("trainer-unused", trainer=edited))[0]["title"].startswith("Start the job again: /job/t.yaml")


def test_yaml_that_could_not_be_read_is_still_where_the_key_goes():
    first = fixes(moved("trainer-unused", trainer=Options("t.yaml")))[0]
    assert first["detail"] == "Set this in t.yaml.\nddp_find_unused_parameters: true"


def test_script_that_makes_its_own_arguments_gets_no_option():
    offered = fixes(configured(recorded("trainer-short"), trainer=yaml(streaming=Setting(True, 3))))
    assert offered == fixes(recorded("trainer-short"))


def test_fsdp_under_accelerate_keeps_the_other_classes():
    snapshot = moved("head-fsdp", accelerate=yaml(fsdp_transformer_layer_cls_to_wrap=Setting(None, 9, 2)))
    (model,) = snapshot.models.values()
    model.modules[2] = replace(model.modules[2], type="Reader")
    assert written(fixes(snapshot)[1]) == [("/job/t.yaml", 9, 1, ["  fsdp_transformer_layer_cls_to_wrap: Linear"])]


RUN = library("llamafactory/train/tuner.py", "run_exp")
CALLBACK = library("transformers/trainer_callback.py", "call_event")


def held_up_in(*frames, spinning=(), **settings):
    """A constructed LLaMA-Factory job, whose rank 0 is in these frames."""
    snapshot = job([*frames, RUN], [c10d("barrier"), RUN], spinning=spinning)
    snapshot.ranks[0].life = Life(reads_input=not spinning)
    return fixes(configured(snapshot, trainer=yaml(**settings)))


def test_tracker_that_asks_for_a_login_is_turned_off():
    login = [library("wandb/util.py", "prompt_choices"), library("wandb/sdk/wandb_init.py", "init")]
    first = held_up_in(*login, CALLBACK, report_to=Setting(None, 5, lines=3))[0]
    assert written(first) == [("/job/t.yaml", 5, 3, ["report_to: none"])]
    assert not any("report_to" in str(fix) for fix in held_up_in(*login))
    assert not any("report_to" in str(fix) for fix in held_up_in(*login, CALLBACK, report_to=Setting(False, 5)))


def test_swanlab_is_turned_off_by_the_key_that_turned_it_on():
    first = held_up_in(library("swanlab/data/sdk.py", "init"), CALLBACK, use_swanlab=Setting(True, 5))[0]
    assert written(first) == [("/job/t.yaml", 5, 1, ["use_swanlab: false"])]


def waiting_in(*frames):
    """As `held_up_in`, at rest there for a quarter of an hour."""
    snapshot = job([*frames, RUN], [c10d("barrier"), RUN], seconds=900)
    return fixes(configured(snapshot, trainer=yaml()))


def test_stuck_download_keeps_the_job_off_the_hub():
    reading = Frame("readinto", "/env/lib/python3.11/socket.py", 1, "socket.py")
    first = waiting_in(reading, library("huggingface_hub/file_download.py", "http_get"))[0]
    assert first["detail"] == "export HF_HUB_OFFLINE=1"
    assert "HF_HUB_OFFLINE" not in str(waiting_in(reading))


def test_generation_in_evaluation_is_turned_off_only_if_it_is_on():
    snapshot = recorded("generate")
    for frames in snapshot.stacks.values():
        frames.append(library("transformers/trainer_seq2seq.py", "prediction_step"))
    on, off = (fixes(moved(snapshot, trainer=yaml(predict_with_generate=Setting(each, 5)))) for each in (True, False))
    assert [("/job/t.yaml", 5, 1, ["predict_with_generate: false"])] in map(written, on)
    assert "predict_with_generate" not in str(off)


def test_timeout_is_a_key_unless_it_is_long_already():
    tokenizing = library("datasets/arrow_dataset.py", "_map_single")
    assert written(held_up_in(tokenizing, spinning=[0])[-1]) == [("/job/t.yaml", 2, 0, ["ddp_timeout: 7200"])]
    long = held_up_in(tokenizing, spinning=[0], ddp_timeout=Setting(180_000_000, 5))[-1]
    assert "50,000 hours" in long["title"] and not long["edits"] and not long["detail"]


def test_loader_workers_are_turned_off_with_what_needs_them():
    options = yaml(dataloader_num_workers=Setting(4, 5), dataloader_persistent_workers=Setting(True, 6))
    snapshot = configured(recorded("host-fork"), trainer=options)
    for frames in snapshot.stacks.values():
        frames.append(RUN)
    lines = [line for *_, lines in written(fixes(snapshot)[0]) for line in lines]
    assert lines == ["dataloader_num_workers: 0", "dataloader_persistent_workers: false"]


def test_patch_that_exists_is_added_to():
    forgotten, loaded = (fixes(moved("speech", has_patch=True, loads_patch=loads))[0] for loads in (False, True))
    assert "started without your earlier patch" in forgotten["detail"] and "export PYTHONPATH" in forgotten["detail"]
    assert "runs with your earlier patch" in loaded["detail"] and "export" not in loaded["detail"]


def test_short_stream_is_mended_by_keys_that_are_not_set_yet():
    settings = {"streaming": Setting(True, 3), "dataloader_drop_last": Setting(True, 4)}
    offered = fixes(moved("trainer-short", trainer=Options("/job/t.yaml", 1, settings)))
    assert written(offered[0]) == [("/job/t.yaml", 3, 1, ["streaming: false"])]
    assert not any("drop_last" in fix["detail"] for fix in offered)


@pytest.mark.parametrize("name", ["speech", "layer-drop", "generate", "head-fsdp", "uneven-nan-ddp", "main-metric-ddp"])
def test_edit_of_a_package_becomes_a_patch_and_the_line_is_still_shown(name):
    plain, packaged = (report_of(each)["findings"][0] for each in (recorded(name), moved(name)))
    assert (packaged["id"], packaged["location"]["line"]) == (plain["id"], plain["location"]["line"])
    ((file, _, _, lines),) = written(packaged["fixes"][0])
    assert file == "/job/hang_fix/sitecustomize.py"
    assert all(repr(line) in "".join(lines) for edit in plain["fixes"][0]["edits"] for line in edit["lines"])


def test_unknown_program_is_shown_at_its_own_innermost_line():
    main, report = library("coach/cli.py", "main"), library("coach/log.py", "report")
    usual = [c10d("all_reduce"), library("coach/loop.py", "step"), main]
    odd = [c10d("barrier"), library("meters/sync.py", "sync"), report, main]
    assert report_of(job(usual, odd, usual))["findings"][0]["location"]["file"] == report.file


SOURCE = 'def f(x):\n    if x != "no":\n        x += "!"\n    return x\n\ndef g():\n    pass\n'


def test_patch_changes_the_lines_keeps_their_numbers_and_refuses_another_version(tmp_path):
    (file := tmp_path / "site-packages" / "lib.py").parent.mkdir()
    file.write_text(SOURCE)
    (folder := tmp_path / "it's a $job").mkdir()
    snapshot = configured(job([c10d("barrier")]), folder=str(folder))
    snapshot = Snapshot(snapshot.ranks, stacks=snapshot.stacks, sources={str(file): SourceFile({1: SOURCE})})
    edits = [
        Edit(str(file), 2, 0, ["    if x:", "        x += str(", "'\\'')"]),
        Edit(str(file), 4, 1, ["    return x * 2"]),
    ]
    fix = kept_outside(Case(snapshot), Fix("", "", "", edits))
    (folder / "hang_fix").mkdir()
    (folder / "hang_fix" / "sitecustomize.py").write_text("\n".join(fix.edits[0].lines))

    def run():
        code = "import lib; print(lib.f('a'), lib.g.__code__.co_firstlineno)"
        command = ["sh", "-c", f'{fix.example[0]}; exec "$@"', "sh", sys.executable, "-c", code]
        return subprocess.run(command, env={"PYTHONPATH": str(file.parent)}, capture_output=True, text=True)

    assert run().stdout == "a'!a'! 6\n" and file.read_text() == SOURCE
    file.write_text(f"import os\n{SOURCE}")
    assert "lib.py has changed: remove" in run().stderr


def test_ddp_setting_is_an_option_where_there_is_no_yaml():
    assert fixes(moved("trainer-unused"))[0]["detail"].endswith("\n--ddp_find_unused_parameters true")


VLM = """
def forward(self, input_ids, inputs_embeds, pixel_values, image_grid_thw, pixel_values_videos, video_grid_thw):
    if pixel_values_videos is not None:
        clips = self.get_video_features(pixel_values_videos, video_grid_thw)
    return self.head(inputs_embeds)
def get_video_features(self, pixels, grid):
    return self.visual(pixels, grid)
"""


def first_fix_for_a_lacking_video(source):
    """Constructed: a recording may not hold transformers' source."""
    running = {"pixel_values_videos": tensor(16, 1176), "video_grid_thw": tensor(1, 3, dtype="int64")}
    snapshot = divergence(source, ["visual", "head"], ["visual"], dict.fromkeys(running, Value("none")), running)
    return fixes(moved(snapshot, "transformers/models/x"))[0]


def test_vlm_of_a_known_family_gets_a_dummy_for_each_lacking_kind():
    patch = "\n".join(written(first_fix_for_a_lacking_video(VLM))[0][3])
    assert "range((pixel_values is None) + (pixel_values_videos is None))" in patch
    assert "new_zeros(side * side, 1176)" in patch


def test_inputs_that_cannot_be_made_up_leave_a_gap_in_the_patch():
    first = first_fix_for_a_lacking_video(VLM.replace("get_video_features", "encode"))
    assert first["edits"] == [] and "Fill in the <...>" in first["detail"]
    assert "if pixel_values_videos is None:" in first["detail"] and "export PYTHONPATH" in first["detail"]


OVERRIDE = """\
def compute_loss(self, model, inputs):
    if self.distills:
        return model(**inputs).loss
    return super().compute_loss(model, inputs)
"""


@pytest.mark.parametrize(("line", "calls"), [(3, [3]), (4, [])])
def test_trainer_that_hands_on_to_its_base_class_is_not_the_way_into_the_model(line, calls):
    snapshot = job([MODULE_CALL, own("compute_loss", line)])
    snapshot.sources = {SCRIPT: SourceFile({1: OVERRIDE})}
    snapshot.ranks[0].samples[-1].threads[0].locals = {1: {"model": Value("engine", "DeepSpeedEngine")}}
    case = Case(snapshot)
    assert [hop.call.lineno for hop in way_into_model(case.ranks, case.code)] == calls
