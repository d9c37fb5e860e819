import io
import re
from dataclasses import replace

import pytest

from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence import fileformat
from hangdoc.report import stacks, terminal
from hangdoc.report.page import Page
from tests.support.constructed import recorded, report_of
from tests.support.scenarios import RECORDED
from tests.support.text_file import TextFile


@pytest.mark.parametrize("name", ["speech", "router", "layer-drop", "generate", "lookalike-loader", "mismatch"])
def test_wording(name, snapshot):
    assert terminal.render(diagnose(recorded(name))) == snapshot(extension_class=TextFile)


@pytest.mark.parametrize("scenario", RECORDED, ids=lambda scenario: scenario.name)
def test_report_fits_a_screen_and_verbose_has_every_frame(scenario):
    diagnosis = diagnose(recorded(scenario.name))
    to_paste = sum(len(edit.lines) for fix in diagnosis.findings[0].fixes for edit in fix.edits)
    assert len(terminal.render(diagnosis).splitlines()) - to_paste <= 40
    verbose = terminal.render(diagnosis, verbose=True)
    assert all(
        f":{shown.frame.line} {shown.frame.function}" in verbose for group in diagnosis.groups for shown in group.frames
    )


@pytest.mark.parametrize("width", [80, 100])
def test_long_module_names_keep_the_columns(width):
    diagnosis = diagnose(recorded("speech"))
    module = "base_model.model.model.vision_tower.vision_model.encoder.layers.23.self_attn.out_proj.lora_A.default"
    diagnosis.ranks[1] = replace(diagnosis.ranks[1], doing=f"gathering {module} in forward")
    stacks.add_table(page := Page(width), diagnosis)
    lines = [line.plain for line in page.lines]
    (column,) = {line.index("speech_fusion.py:") for line in lines if "speech_fusion.py:" in line}
    assert max(map(len, lines)) <= width and sum("speech_fusion.py:" in line for line in lines) == 2
    assert module in "".join(line[len("  ranks 0,2  ") : column].strip() for line in lines)


def test_printed_edits_can_be_made_from_top_to_bottom():
    diagnosis = diagnose(recorded("speech"))
    edits = [Edit("a.py", 2, 0, ["x"]), Edit("a.py", 9, 1, ["y"]), Edit("b.py", 1, 1, ["z"]), Edit("b.py", 5, 0, ["z"])]
    diagnosis.findings[0].fixes = [Fix("Do it.", "", "None.", edits)]
    assert re.findall(r"\b[ab]\.py:\d", terminal.render(diagnosis)) == ["a.py:9", "a.py:2", "b.py:1", "b.py:5"]


def test_text_from_the_job_stays_text(monkeypatch):
    hostile = rb"[red]\u001b]0;title\u0007\u202e\nHUNG/speech_fusion.py"
    data = fileformat.encode(recorded("speech")).replace(b"speech_fusion.py", hostile)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    stream = io.StringIO()
    stream.write(terminal.render_for(stream, diagnose(fileformat.decode(data)), verbose=True))
    assert "\x1b[1" in stream.getvalue()
    assert r"[red]\x1b]0;title\x07\u202e\nHUNG" in stream.getvalue()
    assert not {"\x07", "\u202e"} & set(stream.getvalue())


def test_json_has_the_promised_fields():
    report = report_of(recorded("speech"))
    (finding,), rank, group = report["findings"], report["ranks"][0], report["groups"][0]
    promised = [
        (report, "schema verdict stall_seconds world_size ranks missing_ranks groups findings next_steps"),
        (rank, "id rank host pid source state"),
        (group, "ranks ids thread frames"),
        (group["frames"][0], "function file line"),
        (
            finding,
            "id confidence summary suspect_ranks suspect_ids location related_locations modules step evidence fixes",
        ),
        (finding["location"], "function file line"),
        (finding["fixes"][0], "title detail cost"),
    ]
    for found, fields in promised:
        assert set(fields.split()) <= found.keys()
    assert (report["schema"], report["stall_seconds"], rank["source"], rank["state"]) == (
        1,
        600,
        "py-spy",
        "collective",
    )
    assert (group["ranks"], group["ids"], group["thread"]) == ([0, 2], ["0", "2"], "MainThread")
    assert group["frames"][0]["file"] == "torch/distributed/distributed_c10d.py"
    assert not any("." in frame["function"] for frame in group["frames"])
