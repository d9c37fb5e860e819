"""Keys that turn off the feature in which a rank is stuck on its host."""

from __future__ import annotations

from dataclasses import replace

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.local.wait_chain import End, follow
from hangdoc.diagnose.fixes.config.settings import Values, has_no_code, trainer_fixes, trainer_options, value_of
from hangdoc.diagnose.frameworks import worker_poll
from hangdoc.diagnose.frameworks.names import CALLS_A_CALLBACK, FETCHES_A_FILE, TRACKERS
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Fix
from hangdoc.diagnose.model.roles import Role

_MAP_WORKERS = "preprocessing_num_workers"


def turning_off(case: Case, rank: RankState) -> list[Fix]:
    return _tracker(case, rank) or _map_workers(case, rank) or _hub(case, rank)


def no_loader_workers(case: Case) -> list[Fix]:
    options = trainer_options(case)
    values: Values = {"dataloader_num_workers": 0}
    if value_of(options, "dataloader_persistent_workers"):
        values["dataloader_persistent_workers"] = False
    prefetches = value_of(options, "dataloader_prefetch_factor")
    detail = "Remove dataloader_prefetch_factor too, which needs workers." if prefetches else ""
    return trainer_fixes(case, Fix("Load the batches in the ranks themselves.", detail, "Slower loading."), values)


def _tracker(case: Case, rank: RankState) -> list[Fix]:
    """Only one that the Trainer calls: report_to has no say in a script's own calls."""
    calls = [at for at, frame in enumerate(rank.frames) if CALLS_A_CALLBACK.match(frame.short_file)]
    within = rank.frames[: max(calls, default=0)]
    name = next((package for package in map(frameworks.package, reversed(within)) if package in TRACKERS), None)
    if name is None:
        return []
    fix = Fix(f"Train without reporting to {name}, which is where it waits.", "", f"No charts in {name}.")
    if name == "wandb":
        fix = replace(fix, detail="With `export WANDB_MODE=offline` instead, it keeps the run for `wandb sync`.")
    has_a_key_of_its_own = name == "swanlab" and value_of(trainer_options(case), "use_swanlab")
    return trainer_fixes(case, fix, {"use_swanlab": False} if has_a_key_of_its_own else {"report_to": "none"})


def _map_workers(case: Case, rank: RankState) -> list[Fix]:
    """Only where the fork is to blame. Since datasets 4.1 even a count of one forks, and only a YAML can say null."""
    options = trainer_options(case)
    if worker_poll(rank.frames) is None or not (options and options.file and value_of(options, _MAP_WORKERS)):
        return []
    if follow(case, rank).end not in (End.FORKED_LOCK, End.NATIVE_LOCK):
        return []
    fix = Fix("Prepare the data set in the rank itself.", "", "Slower preparation, once: the result is cached.")
    return trainer_fixes(case, fix, {_MAP_WORKERS: "null"})


def _hub(case: Case, rank: RankState) -> list[Fix]:
    fetches = any(FETCHES_A_FILE.match(frame.short_file) for frame in rank.frames)
    if not (fetches and rank.roles & {Role.SOCKET_WAIT} and has_no_code(case)):
        return []
    title = "Fetch the model and the data before the job, with `hf download`, and keep the job off the Hub."
    return [Fix(title, "", "A file that is not in the cache is an error.", example=["export HF_HUB_OFFLINE=1"])]
