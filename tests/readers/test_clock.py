"""How long a log was silent, and which of its lines are steps."""

from datetime import datetime, timedelta

import pytest

from hangdoc.evidence.files import Timing
from hangdoc.readers.collection import Collection
from tests.support.pastes import snapshot_of, steps, watchdog

START = datetime(2031, 12, 31, 23, 57)
ISO = "%Y-%m-%d %H:%M:%S,120 INFO "


def at(seconds, form=ISO):
    return (START + timedelta(seconds=seconds)).strftime(form)


def training(form=ISO, count=3, prefix="", pause=60):
    return "".join(f"{prefix}{at(pause * step, form)}step {step} loss 2.{step}1\n" for step in range(count))


def limit(seconds):
    return f"slurmstepd: error: *** JOB 9 ON n1 CANCELLED AT {at(seconds, '%FT%T')} DUE TO TIME LIMIT ***\n"


def bar(done, seconds):
    return f"\r {done}%|#  | {done}/100 [{seconds // 60:02}:{seconds % 60:02}<09:00, 1.00s/it]"


def files(*texts):
    return snapshot_of(*texts).outside.files.logs


def timing(text):
    return files(text)[0].timing


@pytest.mark.parametrize(
    "form",
    [
        *(ISO, "[%Y-%m-%dT%H:%M:%S] ", "%Y/%m/%d %H:%M:%S ", "%Y-%m-%d,%H:%M:%S | INFO | ", "%FT%T.123456789Z "),
        *("[I%-m%d %T.1 fit.cpp:3] ", "I%m%d %T.551000 91 fit.py:7] ", "(Core pid=4) INFO %m-%d %T [fit.py:2] "),
        *("%m/%d/%Y %T - INFO - fit - ", "%m/%d %T - mmengine - INFO - ", "[%m/%d/%y %T] ", "%m/%d/%Y %I:%M:%S %p "),
        *("[INFO|trainer.py:21] %F %T,004 >> ", "[NeMo I %F %T fit:3] ", "[rank0]:[titan] %F %T,1 - root - INFO - "),
        *("%T.5 ", "[%T] ", "%b %d %T "),
    ],
)
def test_silence_until_the_time_limit_in_the_next_year(form):
    found = timing(training(form) + limit(120 + 4000))
    assert (round(found.silence, -1), found.may_be_a_zone, found.longest_pause) == (4000, False, 60)


def test_stamps_with_a_zone_and_in_epoch_seconds_agree():
    text = "[1956528000.25] step 1 loss 2.11\n2032-01-01T02:10:00+02:00 still waiting for the others\n"
    assert timing(text) == Timing(599.8)


def test_job_that_was_cut_off_in_its_work():
    assert timing(training() + limit(150)) == Timing(29.9, longest_pause=60)


def test_hours_between_two_clocks_may_be_a_zone():
    assert timing(training() + limit(120 + 7200 + 30)).may_be_a_zone
    assert not timing(training() + limit(120 + 7200 + 200)).may_be_a_zone
    assert timing(training() + limit(120 - 7200)).silence is None


def test_the_launchers_last_word_is_by_the_jobs_own_clock():
    signal = at(150, "W%m%d %T.12 7 torch/distributed/elastic/agent/server/api.py:7] Received 15 death signal\n")
    assert timing(training() + watchdog(0).replace("[E203 10:00:00.1", at(7350, "%FT%TZ [E")) + signal).silence == 30


@pytest.mark.parametrize(
    ("line", "silence"),
    [
        ("Waiting for the other ranks", 3000),
        ("heartbeat: 8 ranks are alive", 3000),
        ('10.0.0.1:4 - "GET /health HTTP/1.1" 200 OK', 3000),
        ("Uploaded shard 7", 120),
    ],
)
def test_only_work_ends_a_silence(line, silence):
    assert round(timing(f"{training()}{at(3000)}{line}\n{limit(3120)}").silence) == silence


@pytest.mark.parametrize(
    ("loads", "silence"),
    [("9 2, 0 2, 0 2", 1000), ("0 2, 0 2, 9 2", 800), ("9 2, 9 1, 0 0", None), ("9 2, 0 0, 0 1", 800)],
)
def test_engine_is_silent_only_with_a_request_in_hand(loads, silence):
    form = "Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {}.0 tokens/s, Running: {} reqs, "
    lines = (at(100 * n, "%F %T ") + form.format(*load.split()) for n, load in enumerate(loads.split(",")))
    assert timing("".join(f"{line}Waiting: 0 reqs\n" for line in lines) + limit(1000)).silence == silence


def test_launchers_lines_alone_show_no_silence():
    assert timing(at(0, "W%m%d %T.55 91 torch/distributed/run.py:7] ***** Note\n") + limit(9000)).silence is None


def test_epochs_give_the_pace():
    assert timing("".join(f"{at(7000 * epoch)}Epoch {epoch} done\n" for epoch in range(3))).longest_pause == 7000


def test_log_that_only_waits_is_silent_from_its_first_line():
    assert timing("".join(f"{at(seconds)}waiting for the lock\n" for seconds in (0, 60, 200))).silence == 200


@pytest.mark.parametrize("rest", ["step 9 loss 1.11\n", "Uploaded shard 7\n", "...\n", "ETA 2031-12-31 23:59:59\n"])
def test_work_without_a_time_leaves_the_silence_unknown(rest):
    assert timing(training() + rest + limit(9000)).silence is None


def test_bar_is_anchored_by_a_stamp_within_it():
    text = f"{bar(1, 10)}{bar(2, 20)}\n{at(0)}Saving model\n{bar(3, 50)}{bar(4, 320)}{bar(4, 900)}"
    found = timing(text + limit(5300))
    assert (round(found.silence), found.longest_pause) == (5000, 270)
    assert round(timing(text + limit(310)).silence) == 10


@pytest.mark.parametrize(
    ("line", "end", "silence"),
    [("Ready", 630, 30), ("Ready", 3600, None), ("Ready", 30600, 30000), ("***** Running training *****", 3600, 3000)],
)
def test_bar_may_have_begun_long_after_the_stamp_above_it(line, end, silence):
    found = timing(f"{at(0, '%F %T ')}{line}\n{bar(0, 0)}{bar(1, 300)}{bar(2, 600)}{limit(end)}")
    assert found.silence == silence


def test_timeout_measures_the_silence_after_steps_without_a_time():
    assert timing(steps(3) + watchdog(1)).silence == 600
    assert timing(steps(3) + "Building an index\n" + watchdog(1)).silence is None


def test_steps_in_one_file_and_the_time_limit_in_another():
    errors = f"{at(-9000)}Starting\n{limit(150)}"
    assert files(errors, training())[0].timing == Timing(29.9, longest_pause=60)
    for output in ("step 1 loss 2.11\n", "Wrote shard 7\n"):
        assert files(errors, output)[0].timing.silence is None


def test_file_that_merely_stops_does_not_shorten_the_silence():
    assert [each.timing.silence for each in files(training(), limit(4120))] == [None, 3999.9]
    assert [each.timing.silence for each in files(training(), f"{at(920)}waiting for rank 1\n")] == [800, 800]


def test_rank_that_fell_silent_first():
    logs = [training(count=count, prefix=f"[rank{rank}]: ") for rank, count in enumerate([9, 8, 4])]
    assert timing("".join(logs)).leads == {"2": 300}
    collection = Collection()
    for rank, count in enumerate([9, 4]):
        collection.add_text(f"rank{rank}.log", training(count=count))
    assert [each.timing.leads for each in collection.snapshot().outside.files.logs] == [{}, {"1": 300}]


@pytest.mark.parametrize(
    "form",
    [
        " [2031-01-02 03:04:05] iteration {:8}/   50000 | consumed samples: 64 | lm loss: 2.{}E+00 |",
        " iteration {:8}/   50000 | consumed samples: 6{} | elapsed time per iteration (ms): 90.1 |",
        "[titan] 2031-01-02 03:04:05,006 - root - INFO - step: {:2}  loss:  8.1{}  grad_norm:  1.2",
        "Epoch 0:  4%|#  | {}/100 [00:0{}<00:12,  4.50it/s, v_num=0]",
        "Epoch 0/9 ━━╺━━━━ {}/100 0:00:0{} • 0:00:12 4.50it/s",
        "01/02 03:04:05 - mmengine - INFO - Epoch(train)  [1][{:4}/7330]  lr: 1.9e-03  eta: 9:10:1{}",
        "2031-01-02 03:04:05 | INFO | train_inner | epoch 001: {:6} / 1102 loss=9.{}, ppl=700",
        "iter {}: loss 3.120{}, time 101.20ms, mfu 30.10%",
        "(TaskRunner pid=7) step:{} - critic/score/mean:0.{}" + " - timing_s/gen:1.5" * 20,
        "[step={}/1000,epoch={}]",
    ],
)
def test_steps_as_frameworks_log_them(form):
    [file] = files("".join(form.format(step, step) + "\n" for step in (1, 2, 3)))
    assert [(sign.first, sign.count) for sign in file.events if sign.kind == "step"] == [(1, 3)]


@pytest.mark.parametrize(
    "text",
    [
        steps(3) + watchdog(1, sequence=1),
        steps(3) + "***** Running training *****\n",
        "Capturing CUDA graphs: 50%|#  | 2/4 [00:02<00:02, 1.00s/it]\n",
        "router_aux_loss: 0.01\nstep: 500\n",
    ],
)
def test_start_up_has_no_steps(text):
    assert "step" not in [sign.kind for sign in files(text)[0].events]


def test_bar_that_a_platform_stamps_only_when_its_line_ends():
    first, last = (at(seconds, "%FT%T.000000000Z ") for seconds in (0, 7000))
    assert timing(f"{first}{bar(1, 10)}\n{last}{bar(2, 20)}{bar(3, 40)}{watchdog(0)}").silence == 6970


def test_each_epochs_bar_has_its_own_start():
    text = f"{bar(100, 600)}\n{at(0)}Saved\n{bar(100, 601)}\n{bar(100, 602)}\n"
    assert timing(text + limit(1300)).silence is None
