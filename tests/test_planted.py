"""The generator of planted faults, and its scoring. No job runs here."""

import ast
import builtins
import random
import subprocess
import sys
from dataclasses import asdict

import pytest

from benchmarks.planted.faults import FAULTS, KINDS
from benchmarks.planted.generate import Truth, build, draw, kinds_in_turn
from benchmarks.planted.scoring import Score, table
from benchmarks.planted.source import unmarked
from tests.support.jobs import ROOT

PLANTABLE = """
    zero3-divergent-module zero3-unsynced-generate fsdp-divergent-module collective-mismatch
    rank-conditional-collective uneven-steps unused-parameters p2p-deadlock rendezvous-incomplete rank-died
    rank-stopped dataloader-stall stale-lock debugger-prompt thread-deadlock blocking-io busy-rank compile-stall
    teardown-hang
"""
TRUTH = Truth("uneven-steps", "skip-on-nan", "ddp", world=4, step=3, suspects=[1, 2], lines=["fit.py:40", "fit.py:41"])


def finding(id="uneven-steps", ranks=(1, 2), confidence="high", file="/srv/fit.py", line=41):
    location = {"file": file, "line": line} if file else None
    return {"id": id, "suspect_ranks": list(ranks), "confidence": confidence, "location": location}


def undefined_names(source):
    used, defined = set(), set(dir(builtins))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else defined).add(node.id)
        elif isinstance(node, ast.alias):
            defined.add(node.asname or node.name.split(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.arg):
            defined.add(node.arg)
    return used - defined


def test_a_seed_gives_the_same_job_in_another_process():
    code = (
        "import dataclasses, benchmarks.planted.generate as g; print(dataclasses.asdict(g.draw(7, 3, 'uneven-steps')))"
    )
    other = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert other.stdout.strip() == str(asdict(draw(7, 3, "uneven-steps")))


@pytest.mark.parametrize("other", [(8, 3, 0), (7, 4, 0), (7, 3, 1)])
def test_another_seed_number_or_attempt_gives_another_job(other):
    seed, number, attempt = other
    assert draw(seed, number, "uneven-steps", attempt).files != draw(7, 3, "uneven-steps").files


def test_a_hundred_jobs_hold_every_kind_five_times():
    kinds = kinds_in_turn(0, 100)
    assert len(kinds) == 100
    assert all(kinds.count(kind) >= 5 for kind in PLANTABLE.split())
    assert all(sum(fault.kind == kind for fault in FAULTS) >= 2 for kind in KINDS)


def test_every_fault_gives_scripts_that_compile_and_a_truth_that_fits_them():
    rng = random.Random(0)
    for fault in FAULTS:
        job = build(rng, fault, rng.choice(fault.frameworks))
        for name, source in job.files.items():
            if name.endswith(".py"):
                compile(source, name, "exec")
                assert not undefined_names(source), job.truth
                assert "#" not in source, "a comment could give the fault away"
        for name, number in (each.split(":") for each in job.truth.lines):
            assert job.files[name].splitlines()[int(number) - 1].strip(), job.truth
        assert job.truth.suspects
        assert not fault.minority or 2 * len(job.truth.suspects) < job.truth.world


def test_a_fault_from_the_data_is_in_the_suspects_batch_at_the_step():
    fault = next(each for each in FAULTS if each.variant == "skip-on-nan")
    for seed in range(5):
        job = build(random.Random(seed), fault, fault.frameworks[0])
        shards = [text.splitlines() for name, text in sorted(job.files.items()) if name.endswith(".jsonl")]
        odd = {rank: [at for at, row in enumerate(rows) if "NaN" in row] for rank, rows in enumerate(shards)}
        assert [rank for rank, rows in odd.items() if rows] == job.truth.suspects
        assert {rows[0] / len(rows) for rows in odd.values() if rows} == {job.truth.step}


def test_marks_become_line_numbers():
    assert unmarked("a\nif b:  #!\n    c") == ("a\nif b:\n    c", [2])


@pytest.mark.parametrize(
    ("findings", "right", "right_line", "wrong_with_high"),
    [
        ([finding()], True, True, False),
        ([finding(ranks=(2, 1), confidence="low")], True, True, False),
        ([finding(line=42)], True, False, False),
        ([finding(file="/srv/refit.py")], True, False, False),
        ([finding(file=None)], True, False, False),
        ([finding(ranks=(1,))], False, False, True),
        ([finding(ranks=(0, 1, 2), confidence="medium")], False, False, False),
        ([finding(id="collective-mismatch")], False, False, True),
        ([finding(id="unknown", confidence="low"), finding()], False, False, False),
        ([finding(), finding(id="busy-rank")], True, True, True),
        ([], False, False, False),
    ],
)
def test_scoring(findings, right, right_line, wrong_with_high):
    score = Score("000", TRUTH, findings)
    assert (score.right, score.right_line, score.wrong_with_high) == (right, right_line, wrong_with_high)


def test_the_table_counts_by_kind_and_names_each_miss():
    stopped = Truth("rank-stopped", "stopped-by-a-signal", "fsdp", world=2, step=0, suspects=[0], lines=[])
    scores = [
        Score("000", TRUTH, [finding()]),
        Score("001", TRUTH, [finding(ranks=(3,))]),
        Score("002", stopped, [], "no report in time"),
    ]
    assert table(scores).splitlines()[2:] == [
        "| `rank-stopped` | 1 | 0 | - | 0 |",
        "| `uneven-steps` | 2 | 1 | 1 of 2 | 1 |",
        "| all | 3 | 1 | 1 of 2 | 1 |",
        "",
        "- 001: planted uneven-steps [1, 2] (skip-on-nan, ddp, 4 ranks, step 3), found uneven-steps [3] (high)",
        "- 002: planted rank-stopped [0] (stopped-by-a-signal, fsdp, 2 ranks, step 0), found no report in time",
    ]
