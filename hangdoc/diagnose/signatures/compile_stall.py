"""Some ranks compile, or wait for a compiler."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import listed
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.facts.local import wording
from hangdoc.diagnose.facts.local.causes import Cause, chains_to, compilers
from hangdoc.diagnose.facts.local.wait_chain import End, WaitChain, follow
from hangdoc.diagnose.facts.roots import Held, absent, ends_without_a_stack, held
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.draft import GOES_ON
from hangdoc.diagnose.findings.hints import Hints
from hangdoc.diagnose.findings.local_waits import alike, chain_finding, holds_the_job_up, ranks_of, what_was_measured
from hangdoc.diagnose.fixes.local import io
from hangdoc.diagnose.fixes.timeouts import longer_timeout
from hangdoc.diagnose.frameworks import build_in
from hangdoc.diagnose.frameworks.deepspeed import DEEPSPEED_BUILDER
from hangdoc.diagnose.model.result import Confidence, Finding, Fix, Hint, Support
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier, Traits

ID = "compile-stall"
TRAITS = Traits(Tier.LOCAL_WAIT)
_CACHES = {"torch.compile": ("TORCHINDUCTOR_CACHE_DIR", "inductor"), "triton": ("TRITON_CACHE_DIR", "triton")}
_WHAT = {"deepspeed": "a DeepSpeed op", "extension": "an extension", "triton": "a Triton kernel"}


def check(case: Case) -> Finding | None:
    found = [*map(_as_far_as_the_work, chains_to(case, Cause.COMPILER)), *_in_motion(case)]
    if not found:
        return None
    chain = alike(found)[0][0]
    build = next(filter(None, (build_in(actor.frames) for actor in chain.actors)), None)
    works = any(each.rank.busy or each.end is End.RUNS for each in found)
    what = f" {_WHAT[build]}" if build in _WHAT else " for torch.compile" if build else ""
    if works:
        does = f"is compiling{what}"
        why = GOES_ON
    else:
        does, why = "waits for a compiler that does no work", f"It was started to compile{what or ' something'}."
    finding = chain_finding(ID, _confidence(case, found, chain, works), does, why, case, found)
    names = list(map(wording.program, compilers(chain)))
    if works:
        finding.evidence = (
            [f"{listed(names, 4)} run{'s' * (len(names) == 1)} beneath rank {chain.rank.id}."] if names else []
        )
        finding.evidence.append("The compiler is at work, so this is slow and not stuck.")
        waiting = [rank for rank in held_up(case, finding.suspect_ids) if Role.FILE_LOCK not in rank.roles]
        finding.fixes = [_build_ahead(chain, build), *([longer_timeout(case, waiting[0])] if waiting else [])]
    else:
        finding.evidence = what_was_measured(chain)
        finding.fixes = _for_a_stuck_compiler(chain, build)
    return finding


def _as_far_as_the_work(chain: WaitChain) -> WaitChain:
    """Compilers come and go, so the end of the chain may be a helper that rests while another works."""
    return _running(chain) if chain.rank.busy else chain


def _running(chain: WaitChain) -> WaitChain:
    return chain if chain.end is End.RUNS else WaitChain(chain.rank, chain.host, chain.host.start, end=End.RUNS)


def _in_motion(case: Case) -> list[WaitChain]:
    """Tracing and code generation are Python, so such a rank never rests. It matters only if others wait for it."""
    moving = [rank for rank in case.awaited if not case.is_settled(rank) and build_in(rank.frames)]
    moving = [rank for rank in moving if rank.state == "running" and Role.FILE_LOCK not in rank.roles]
    return [_running(follow(case, rank)) for rank in moving] if held_up(case, draft.ids(moving)) else []


def _confidence(case: Case, found: list[WaitChain], chain: WaitChain, works: bool) -> Confidence:
    if works:
        others = held_up(case, draft.ids(ranks_of(found)))
        return "high" if len(others) + len(found) == len(case.ranks) else "medium"
    return (
        "high"
        if chain.end in (End.IO, End.STOPPED) and not chain.guessed and holds_the_job_up(case, found)
        else "medium"
    )


def _build_ahead(chain: WaitChain, build: str | None) -> Fix:
    title, cost = "Let it finish, and keep the result for later runs.", "A new build after each change or upgrade."
    if build in _CACHES:
        detail = "Pad batches to a few shapes, so that no rank compiles alone."
        variable, folder = _CACHES[build]
        if variable in chain.host.own.build_settings:
            return Fix("Let it finish.", detail, "The padding.")
        detail += " Put the cache where it outlives the job:"
        return Fix(title, detail, cost, example=[f'export {variable}="$HOME/.cache/{folder}"'])
    title = "Let it finish. From then on, build ahead of the job."
    if build == "deepspeed":
        lines = (chain.host.code.line_of(frame) for frame in chain.rank.frames)
        builder = next((found[1] for text in lines if (found := DEEPSPEED_BUILDER.search(text))), None)
        line = f"python -c 'from deepspeed.ops.op_builder import {builder}; {builder}().load()'"
        example = [line] if builder else ["DS_BUILD_OPS=1 pip install --no-build-isolation deepspeed"]
        return Fix(title, "On a host with the same software and GPUs:", cost, example=example)
    frame = chain.host.start.own_frame
    call = f"the call in {frame.function}()" if frame and frame.function != "<module>" else "this call"
    detail = f"Run {call} once in a plain process, and keep its build folder between jobs."
    return Fix(title, detail, cost)


def _for_a_stuck_compiler(chain: WaitChain, build: str | None) -> list[Fix]:
    fixes = io.fixes(chain)
    if build == "torch.compile" and "TORCHINDUCTOR_COMPILE_THREADS" not in chain.host.own.build_settings:
        title = "Compile in the rank itself, and keep the cache on a local disk."
        example = ['export TORCHINDUCTOR_COMPILE_THREADS=1 TORCHINDUCTOR_CACHE_DIR="$(mktemp -d)"']
        return [*fixes, Fix(title, "", "Slower compiling, from an empty cache.", example=example)]
    detail = "If you kill the job instead, delete the file `lock` in its build folder, or the next run waits for that."
    kill = [chain.host.command(f"kill {chain.last.process.pid}")] if chain.left_the_rank else []
    title = "End the compiler, and run the build by hand to see where it stops."
    return [*fixes, Fix(title, detail if build in _WHAT and build != "triton" else "", "This run fails.", example=kill)]


_AHEAD = Fix("Build ahead, in a single process, and keep the cache.", "", "A separate step.")
_hint = Hints(ID, "A build can take many minutes, and prints little.", [_AHEAD])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    if ranks := held(case, root, Held.COMPILER):
        yield _hint.of_ranks(case, Support.SHOWN, ranks, "compiling")
    elif case.logs.ends_in("building", "built") and ends_without_a_stack(case, root):
        yield _hint(case, Support.HINTED, "The log stops while an extension is being built.", absent(root))
