"""Real `llamafactory-cli train` jobs."""

from dataclasses import replace

import pytest

from tests.frameworks.from_a_config.runs import hang_and_mend
from tests.frameworks.llamafactory.jobs import EXPERT, FAULTS, prepare


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_first_fix_lets_it_finish(fault, tmp_path):
    prepare(tmp_path, fault)
    hang_and_mend("llamafactory", "llamafactory-cli train train.yaml", tmp_path, fault)


def test_under_accelerate_the_fix_is_in_the_json_that_its_config_names(tmp_path):
    prepare(tmp_path, fault := replace(EXPERT, name="", overrides=("deepspeed=null",)))
    launch = 'accelerate launch --config_file accelerate.yaml --main_process_port "$MASTER_PORT"'
    hang_and_mend("llamafactory", f"{launch} -m llamafactory.launcher train.yaml", tmp_path, fault)
