"""Recordings of LLaMA-Factory and swift, as they were made and with other configs."""

import subprocess

import pytest
from msgspec.structs import asdict, replace

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence.config import Options, Setting
from hangdoc.report import terminal
from tests.frameworks.from_a_config.faults import REMOTE_CODE, check_cause, check_line_and_fix
from tests.frameworks.llamafactory.jobs import FAULTS
from tests.frameworks.swift.jobs import EXPERT
from tests.support.configs import configured, fixes, written, yaml
from tests.support.constructed import recorded, report_of


def with_json(**changes):
    snapshot = recorded("llamafactory-expert")
    return configured(snapshot, deepspeed=replace(snapshot.ranks[0].config.deepspeed, **changes))


@pytest.mark.parametrize("fault", [*FAULTS, EXPERT], ids=lambda fault: fault.name)
def test_recorded_job(fault):
    snapshot = recorded(fault.name)
    check_cause(fault, report_of(snapshot))
    if fault.file == REMOTE_CODE:  # the others' lines are in a library's source, which a recording must not hold
        check_line_and_fix(fault, terminal.render(diagnose(snapshot)))


def test_leaf_is_a_line_of_the_deepspeed_file():
    leaf = fixes(recorded("llamafactory-expert"))[0]
    assert written(leaf) == [("/job/ds_z3_config.json", 8, 0, ['    "leaf_module": {"classes": ["Council"]},'])]


@pytest.mark.parametrize("name", ["llamafactory-expert", "llamafactory-lora", "swift-expert"])
def test_stage_2_is_refused_where_a_trained_module_is_skipped(name):
    assert "ZeRO-2" not in str(fixes(recorded(name)))


def stage_2(**config):
    (fix,) = (fix for fix in fixes(configured(recorded("llamafactory-video"), **config)) if "ZeRO-2" in fix["title"])
    return fix


def test_stage_2_goes_where_the_stage_was_given():
    assert written(stage_2()) == [("/job/ds_z3_config.json", 8, 1, ['    "stage": 2,'])]
    option = stage_2(deepspeed=None, deepspeed_preset="zero3_offload", trainer=None)
    assert option["edits"] == [] and option["detail"].endswith("--deepspeed zero2_offload")
    accelerate = Options("/job/a.yaml", 1, {"zero_stage": Setting(3, 4, 2)})
    assert written(stage_2(deepspeed=None, accelerate=accelerate)) == [("/job/a.yaml", 4, 1, ["  zero_stage: 2"])]


def test_a_list_of_leaves_is_extended_and_not_doubled():
    first = fixes(with_json(leaf_classes=["Other"]))[0]
    assert first["edits"] == [] and first["detail"].endswith('"classes": ["Other", "Council"]')


def test_a_leaf_that_is_listed_already_is_not_offered_as_a_key():
    assert not any('"leaf_module"' in fix["detail"] for fix in fixes(with_json(leaf_classes=["Council"])))
    assert fixes(with_json(leaf_classes=["Council"], changed_since_start=True))[0]["title"].startswith("Start the job")


@pytest.mark.parametrize("changes", [{"reads_leaf_key": False}, {"deepspeed": None, "deepspeed_preset": "zero3"}])
def test_where_the_key_cannot_be_set_the_leaf_is_a_patch(changes):
    ((file, _, _, lines),) = written(fixes(configured(recorded("llamafactory-expert"), **changes))[0])
    assert (file, lines[-1]) == ("/job/hang_fix/sitecustomize.py", "make_leaves('Council')")


def test_file_for_leaves_that_exists_is_added_to():
    forgotten, loaded = (
        fixes(configured(recorded("swift-expert"), has_patch=True, loads_patch=loads))[0]["detail"]
        for loads in (False, True)
    )
    assert "started without this file" in forgotten and "export PYTHONPATH" in forgotten
    assert "loads this file already" in loaded and "export" not in loaded
    assert all("Insert before /job/hang_fix/sitecustomize.py:1\n" in detail for detail in (forgotten, loaded))


def test_export_keeps_the_path_and_takes_any_folder_name():
    detail = fixes(configured(recorded("swift-expert"), folder="/it's a $job"))[0]["detail"]
    command = ["sh", "-c", f'{detail.splitlines()[-1]}; echo "$PYTHONPATH"']
    assert subprocess.check_output(command, env={"PYTHONPATH": "/lib"}, text=True) == "/lib:/it's a $job/hang_fix\n"


def ddp_with(**settings):
    return fixes(configured(recorded("llamafactory-ddp"), trainer=yaml(**settings)))


def test_ddp_setting_goes_where_it_takes_effect():
    assert ("/job/train.yaml", 31, 1, ["ddp_find_unused_parameters: true"]) in written(
        fixes(recorded("llamafactory-ddp"))[0]
    )
    both = ["ddp_find_unused_parameters: true", "use_reentrant_gc: false"]
    assert written(ddp_with()[0]) == [("/job/t.yaml", 2, 0, both)]
    first = ddp_with(ddp_find_unused_parameters=Setting(False), use_reentrant_gc=Setting(False, 3))[0]
    assert first["edits"] == [] and first["detail"].endswith("command line, give:\nddp_find_unused_parameters=true")


def test_ddp_setting_that_is_on_is_not_offered():
    offered = ddp_with(ddp_find_unused_parameters=Setting(True, 3))
    assert offered and not any("find_unused" in fix["title"] + fix["detail"] for fix in offered)


def test_swifts_preset_is_changed_in_the_yaml_that_only_its_launcher_names():
    swifts = asdict(recorded("swift-expert").ranks[0].config)
    assert written(stage_2(**swifts)) == [("/job/train.yaml", 8, 1, ["deepspeed: zero2"])]


def test_second_run_of_a_tower_is_not_put_down_to_its_first_layer():
    """The rank is moved on by one module, to the first that has weights."""
    snapshot = recorded("llamafactory-video")
    (state,) = snapshot.ranks[1].zero3
    state.entered, state.entering = state.entered + 1, state.entering + 1
    assert report_of(snapshot)["findings"][0]["summary"] == "Rank 1 ran model.visual 2 times, and rank 0 ran it once."
