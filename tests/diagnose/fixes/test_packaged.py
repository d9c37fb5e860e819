"""Users with no code of their own: recordings moved into a package, and constructed snapshots."""

import pytest
from msgspec.structs import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes.config.packages import kept_outside
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.source.bindings import way_into_model
from hangdoc.evidence import fileformat
from hangdoc.evidence.config import Options, Setting
from hangdoc.evidence.lifecycle import Life
from hangdoc.evidence.snapshot import Frame, SourceFile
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


def test_stage_2_is_refused_where_a_trained_module_is_skipped():
    assert "ZeRO-2" not in str(fixes(moved("speech", deepspeed_preset="zero3")))


def test_setting_made_since_the_start_needs_only_a_restart():
    edited = replace(yaml(ddp_find_unused_parameters=Setting(True, 3)), changed_since_start=True)
    assert fixes(moved("trainer-unused", trainer=edited))[0]["title"].startswith("Start the job again: /job/t.yaml")


def test_yaml_that_could_not_be_read_is_still_where_the_key_goes():
    first = fixes(moved("trainer-unused", trainer=Options("t.yaml")))[0]
    assert first["detail"].endswith(" Set this in t.yaml.\nddp_find_unused_parameters: true") and not first["edits"]


def test_script_that_makes_its_own_arguments_gets_no_option():
    offered = fixes(configured(recorded("trainer-short"), trainer=yaml(streaming=Setting(True, 3))))
    assert offered == fixes(recorded("trainer-short"))


def test_fsdp_under_accelerate_keeps_the_other_classes():
    snapshot = moved("head-fsdp", accelerate=yaml(fsdp_transformer_layer_cls_to_wrap=Setting(None, 9, 2)))
    (model,) = snapshot.models.values()
    model.modules[2] = replace(model.modules[2], type="Reader")
    assert written(fixes(snapshot)[0]) == [("/job/t.yaml", 9, 1, ["  fsdp_transformer_layer_cls_to_wrap: Linear"])]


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


def generating(setting):
    snapshot = recorded("generate")
    for frames in snapshot.stacks.values():
        frames.append(library("transformers/trainer_seq2seq.py", "prediction_step"))
    return fixes(moved(snapshot, trainer=yaml(predict_with_generate=setting)))


def test_generation_in_evaluation_is_turned_off_only_if_it_is_on():
    assert written(generating(Setting(True, 5))[0]) == [("/job/t.yaml", 5, 1, ["predict_with_generate: false"])]
    assert "predict_with_generate" not in str(generating(Setting(False, 5)))


def test_option_comes_before_lines_that_are_only_shown():
    option, shown = generating(Setting(True))
    assert option["detail"].endswith("\n--predict_with_generate false") and "synced_gpus=True" in shown["detail"]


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


def test_short_stream_is_mended_by_keys_that_are_not_set_yet():
    settings = {"streaming": Setting(True, 3), "dataloader_drop_last": Setting(True, 4)}
    offered = fixes(moved("trainer-short", trainer=Options("/job/t.yaml", 1, settings)))
    assert written(offered[0]) == [("/job/t.yaml", 3, 1, ["streaming: false"])]
    assert not any("drop_last" in fix["detail"] for fix in offered)


@pytest.mark.parametrize("name", ["speech", "layer-drop", "generate", "head-fsdp", "uneven-nan-ddp", "main-metric-ddp"])
def test_edit_of_a_package_is_only_shown(name):
    plain, packaged = (report_of(each)["findings"][0] for each in (recorded(name), moved(name)))
    assert (packaged["id"], packaged["location"]["line"]) == (plain["id"], plain["location"]["line"])
    assert not any(fix["edits"] for fix in packaged["fixes"])
    first = plain["fixes"][0]
    (shown,) = (fix["detail"] for fix in packaged["fixes"] if fix["title"] == first["title"])
    assert first["edits"] and "pip install -e" in shown
    for file, line, replaces, lines in written(first):
        end = f"-{line + replaces - 1}" * (replaces > 1)
        assert "\n".join([f" swift/cli/{file.removeprefix('/job/')}:{line}{end}", *lines]) in shown


LIBRARY, COPY = "/env/site-packages/lib/net.py", "/cache/modules/transformers_modules/tiny/net.py"


def outside(*offered, original=None):
    snapshot = job([c10d("barrier")])
    snapshot.sources = {COPY: SourceFile(original=original)}
    return kept_outside(Case(snapshot), [Fix("", "", "", edits) for edits in offered])


def test_shown_lines_say_where_they_go_and_stand_behind_an_edit():
    edits = [Edit(LIBRARY, 2, 0, ["a"]), Edit(LIBRARY, 4, 1, ["b"]), Edit(LIBRARY, 6, 2, [])]
    first, second = outside(edits, key := [Edit("/job/t.yaml", 1, 0, ["c: 1"])])
    assert (first.edits, second.edits) == (key, [])
    assert second.example == [
        "# Before lib/net.py:2",
        "a",
        "# In place of lib/net.py:4",
        "b",
        "# Delete lib/net.py:6-7",
    ]


def test_fix_is_not_applied_by_half():
    (fix,) = outside([Edit(COPY, 2, 0, ["a"]), Edit(LIBRARY, 2, 0, ["b"])], original="/job/tiny/net.py")
    assert fix.edits == [] and {"a", "b"} < set(fix.example)


def test_edit_of_remote_code_goes_to_the_models_folder():
    (fix,) = outside([Edit(COPY, 2, 1, ["a"])], original="/job/tiny/net.py")
    assert (fix.edits, fix.example) == ([Edit("/job/tiny/net.py", 2, 1, ["a"])], [])


@pytest.mark.parametrize("original", [None, LIBRARY, "/cache/hub/models--org--tiny/snapshots/0a1b/net.py"])
def test_remote_code_without_a_folder_of_the_users_is_only_shown(original):
    (fix,) = outside([Edit(COPY, 2, 0, ["a"])], original=original)
    assert (fix.edits, fix.example) == ([], ["# Before transformers_modules/tiny/net.py:2", "a"])
    assert "Download the model to a folder" in fix.detail


def test_unknown_program_is_shown_at_its_own_innermost_line():
    main, report = library("coach/cli.py", "main"), library("coach/log.py", "report")
    usual = [c10d("all_reduce"), library("coach/loop.py", "step"), main]
    odd = [c10d("barrier"), library("meters/sync.py", "sync"), report, main]
    assert report_of(job(usual, odd, usual))["findings"][0]["location"]["file"] == report.file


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


def test_lacking_video_in_transformers_is_mended_in_the_data():
    """Constructed: a recording may not hold transformers' source."""
    running = {"pixel_values_videos": tensor(16, 1176), "video_grid_thw": tensor(1, 3, dtype="int64")}
    snapshot = divergence(VLM, ["visual", "head"], ["visual"], dict.fromkeys(running, Value("none")), running)
    offered = fixes(moved(snapshot, "transformers/models/x"))
    assert offered[0]["title"] == "Train on one kind of sample in each run."
    assert not any(fix["edits"] for fix in offered)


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
