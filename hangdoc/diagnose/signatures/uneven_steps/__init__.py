"""Some ranks ran out of batches, skipped one, or left the loop early."""

from __future__ import annotations

import ast

from hangdoc.diagnose.facts import alike, hooks, skips
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, sentence, verb
from hangdoc.diagnose.facts.fsdp import fsdp_divergence
from hangdoc.diagnose.facts.held_up import all_held, recorded_divergence
from hangdoc.diagnose.facts.layout import in_a_schedule
from hangdoc.diagnose.facts.leaving import teardown_of
from hangdoc.diagnose.findings import draft, steering
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Confidence, DecidingValue, Finding
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.signatures.uneven_steps import fixes
from hangdoc.diagnose.signatures.uneven_steps.causes import Cause, causes_of, length_expression, likeliest
from hangdoc.diagnose.signatures.uneven_steps.lag import Lag, lags, trains
from hangdoc.diagnose.signatures.uneven_steps.logged import ID, suggest
from hangdoc.diagnose.source.call_path import Level
from hangdoc.diagnose.source.guards import Guard
from hangdoc.diagnose.source.syntax import Loop, called_name, holds, last_line

__all__ = ["ID", "TRAITS", "check", "suggest"]

TRAITS = Traits(Tier.STEP, peers="stage", reads_calls=True)
_WHY = "Each step has collectives that need every rank, so all must take the same number of steps."
_DID = {"ran out": "ran out of batches", "skipped": "skipped a step", "left": "left the loop early"}


def check(case: Case) -> Finding | None:
    if exited := hooks.stopped_and_exited(case):
        return steering.finding(ID, case, exited)
    if not all_held(case) or case.generation:
        return None
    if steered := hooks.steering(case):
        if steered.purpose == "stop":
            return steering.finding(ID, case, steered)
        if steered.is_seen:
            return None
    if hooks.lone_metric(case):
        return None
    for lag in lags(case):
        if _counters_agree(lag) is False:
            continue
        found = _in_own_loop(case, lag, lag.level, lag.loop) if lag.level and lag.loop else _in_frameworks(case, lag)
        if found:
            return found
    return None


def _micro_steps(rank: RankState) -> int | None:
    return rank.last.counters.get("micro_steps") if rank.last else None


def _counters_agree(lag: Lag) -> bool | None:
    """DeepSpeed counts the steps. A rank that went through this one too fast has more, and skipped a module."""
    ours, theirs = _micro_steps(lag.stepping[0]), [_micro_steps(rank) for rank in lag.gone]
    if not ours and not any(theirs):
        return None
    in_a_step = lag.stepping[0].phase is not None
    return all(count is not None and count < (ours or 0) + in_a_step for count in theirs) if in_a_step else None


def _model_explains_it(case: Case) -> bool:
    """The ranks that are ahead ran this step, and left out a part of the model."""
    now = case.as_it_rests
    return bool(skips.missing_gradients(now) or fsdp_divergence(now) or recorded_divergence(now))


def _in_frameworks(case: Case, lag: Lag) -> Finding | None:
    if _model_explains_it(case):
        return None
    finding = _finding(case, lag, "medium" if case.runs_ahead else "high", "ran out of batches or stopped early")
    outside_the_model = [level for level in case.call_path(lag.stepping[0]).levels if not level.in_model][-1:]
    for level in outside_the_model:
        draft.point_at(finding, case, level.scope.location(level.line))
    finding.evidence.append("The loop is the framework's. The line shown starts it.")
    finding.fixes = fixes.for_frameworks_loop(case, lag.stepping[0])
    return finding


def _in_own_loop(case: Case, lag: Lag, level: Level, loop: Loop) -> Finding | None:
    causes = causes_of(case, lag, level, loop)
    likely = likeliest(case, lag, level, loop, causes)
    confirmed = any(cause.confirmed for cause in likely)
    if not likely or (not confirmed and (_model_explains_it(case) or _waits_in_a_side_branch(case, lag, level, loop))):
        return None
    decided = confirmed or _counters_agree(lag) or (not case.runs_ahead and not lag.same_round)
    # A source of unknown length can always end early. A way out that the user wrote is likelier.
    written = [cause for cause in likely if cause.node is not loop] or likely
    did = " or ".join(dict.fromkeys(_DID[cause.kind] for cause in (*written, *likely)))
    finding = _finding(case, lag, "high" if decided else "medium", did)
    if len(written) == 1:
        _point_at(finding, case, lag, written[0])
    else:
        draft.point_at(finding, case, level.scope.location(loop.lineno))
    if len(likely) > 1:
        finding.related_locations = [cause.level.scope.location(cause.node.lineno) for cause in likely]
        lines = ", ".join(str(cause.node.lineno) for cause in likely)
        finding.explanation += f" Lines {lines} can each cost a rank a step, and nothing shows which did."
    to_mend = [cause for cause in causes if cause.node is not loop or cause in likely]
    finding.fixes = fixes.for_own_loop(case, to_mend)
    return finding


def _waits_in_a_side_branch(case: Case, lag: Lag, level: Level, loop: Loop) -> bool:
    """Then the others may have taken every step, and only passed that branch by."""
    path, theirs = case.call_path(lag.stepping[0]), case.call_path(lag.gone[0])
    for each in (each for each in path.levels if not each.in_model):
        shared = own.guards if (own := theirs.level_in(each.scope)) else []
        for guard in each.guards:
            in_loop = level in each.outwards() and (each is not level or holds(loop, guard.line))
            of_the_step = in_loop and (guard.kind == "exit" or trains(case, each, guard.node))
            of_the_step = of_the_step or (in_a_schedule(path.rank) and _only_picks_arguments(each, guard))
            if guard not in shared and not of_the_step and not alike.is_alike(case, guard.test, each):
                return True
    return False


def _only_picks_arguments(level: Level, guard: Guard) -> bool:
    """As the stages of a pipeline do, each for its own call of the schedule."""
    others = map(called_name, level.scope.calls_in(*guard.other_arm))
    return level.call is not None and called_name(level.call) in others


def _finding(case: Case, lag: Lag, confidence: Confidence, did: str) -> Finding:
    gone = lag.gone
    stepping = [rank for rank in case.readable if rank not in gone]
    summary = (
        f"{sentence(named(gone))} {did}, and {named(stepping)} still {verb(stepping, 'has', 'have')} a step to take."
    )
    finding = draft.new_finding(ID, confidence, summary, _WHY, case, gone)
    where = f"in {leaving}" if (leaving := teardown_of(case, gone[0])) else activities(case, gone)
    past = "past the loop" if lag.left else "further on in the loop"
    finding.chain = [
        *chain_start(case, draft.ids(gone)),
        draft.link(gone, f"{verb(gone, 'is', 'are')} {past}, {where}"),
    ]
    if _counters_agree(lag):
        counted = ", and ".join(f"{_micro_steps(side[0])} on {named(side[:1])}" for side in (gone, lag.stepping))
        finding.evidence.append(f"DeepSpeed's count of finished steps is {counted}, which is in one more.")
    return finding


def _point_at(finding: Finding, case: Case, lag: Lag, cause: Cause) -> None:
    node, level = cause.node, cause.level
    is_loop = isinstance(node, Loop)
    draft.point_at(finding, case, level.scope.location(node.lineno), 0 if is_loop else last_line(node.body[-1]))
    if isinstance(node, Loop) and cause.confirmed and (length := length_expression(node)):
        shown = alike.values_of(case, length, level, [*lag.gone, *lag.stepping])
        finding.values = [DecidingValue(ast.unparse(length), [(ids, value) for value, ids in shown.items()])]
    elif cause.guard and cause.confirmed:
        finding.values = alike.differing(case, cause.guard.test, level, [*lag.gone, *lag.stepping])
