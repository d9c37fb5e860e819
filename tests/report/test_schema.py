"""docs/report.schema.json describes every field that a report has, and no other."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from hangdoc.diagnose.model.result import Ending
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.report import as_json
from hangdoc.supervise.analyze import load
from tests.support.jobs import ROOT, SNAPSHOTS
from tests.support.scenarios import RECORDED

TEXT = (ROOT / "docs" / "report.schema.json").read_text()


def closed(part):
    """The published schema leaves room for later releases. Today's reports must need none."""
    if "properties" in part:
        part["additionalProperties"] = False
    if "examples" in part:
        part["enum"] = part["examples"]
    return part


STRICT = Draft202012Validator(json.loads(TEXT, object_hook=closed))
ONE_OF_EACH_CAUSE = {scenario.finding: next(SNAPSHOTS.glob(f"{scenario.name}.json*")) for scenario in RECORDED}


def problems(diagnosis):
    return [
        f"{error.json_path}: {error.message}" for error in STRICT.iter_errors(json.loads(as_json.render(diagnosis)))
    ]


@pytest.mark.parametrize(
    "file", [*ONE_OF_EACH_CAUSE.values(), *(ROOT / "fixtures" / "formats").iterdir()], ids=lambda file: file.name
)
def test_report_of_a_snapshot_fits(file):
    assert problems(diagnose(load([str(file)], []))) == []


def test_report_of_a_paste_and_of_a_run_fit(tmp_path):
    (paste := tmp_path / "paste").write_text('Thread 7 (idle): "MainThread"\n    main (train.py:3)\n')
    diagnosis = diagnose(load([str(paste)], []))
    diagnosis.ending = Ending("hang")
    assert problems(diagnosis) == []


def test_schema_is_valid_and_the_manual_names_each_field():
    Draft202012Validator.check_schema(schema := json.loads(TEXT))
    fields = {name for part in (schema, *schema["$defs"].values()) for name in part["properties"]}
    assert fields - set(re.findall(r"`(\w+)`", (ROOT / "docs" / "reference.md").read_text())) == set()
