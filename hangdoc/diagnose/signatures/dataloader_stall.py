"""Some ranks wait for a batch from a DataLoader worker that does not get on."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import listed
from hangdoc.diagnose.facts.local import wording
from hangdoc.diagnose.facts.local.actors import Actor
from hangdoc.diagnose.facts.local.causes import Cause, chains_to, retries
from hangdoc.diagnose.facts.local.wait_chain import End, WaitChain
from hangdoc.diagnose.facts.roots import Held, fetching_worker, held
from hangdoc.diagnose.findings.hints import Hints
from hangdoc.diagnose.findings.local_waits import alike, chain_finding, holds_the_job_up, what_was_measured
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.config.settings import trainer_options
from hangdoc.diagnose.fixes.config.switches import no_loader_workers
from hangdoc.diagnose.fixes.local import io, servers, threads
from hangdoc.diagnose.frameworks import awaits_batch
from hangdoc.diagnose.frameworks.pytorch import LOADER_CHECK_SECONDS
from hangdoc.diagnose.model.result import Confidence, Finding, Fix, Hint, Support
from hangdoc.diagnose.model.traits import Tier, Traits

ID = "dataloader-stall"
TRAITS = Traits(Tier.LOCAL_WAIT)
_TIMEOUT_SECONDS = "300"
NO_WORKERS = Fix(
    "Run with `num_workers=0`, so that the stack or the error is the rank's own.", "", "Slower loading, for that run."
)


def check(case: Case) -> Finding | None:
    found = chains_to(case, Cause.LOADER)
    if not found:
        return None
    chain = alike(found)[0][0]
    index = _sample_index(case, chain.worker) if chain.worker else None
    does = "waits for a DataLoader worker"
    if chain.worker and len(found) > 1:
        does = "waits for DataLoader workers that are stuck"
    elif chain.worker:
        does += " that is stuck" + ("" if index is None else f" on sample {index}")
    explanation = "A DataLoader hands out its batches in order, so one stuck worker stops it."
    finding = chain_finding(ID, _confidence(case, found, chain), does, explanation, case, found)
    finding.evidence = [*_sample(chain, index), *what_was_measured(chain)]
    if retries(chain):
        finding.evidence.append("It sleeps after an error, in a loop that tries again. A later try may succeed.")
    if chain.end is End.IDLE_CHILDREN:
        finding.evidence.append(
            "A batch may have been lost on its way, as when it cannot be pickled or /dev/shm is full."
        )
    elif chain.worker is None:
        finding.evidence.append(
            "No worker could be read. `py-spy dump --pid PID` on the rank's children shows their lines."
        )
    finding.fixes = _mend_the_worker(case, chain) + _loader_timeout(case, chain)
    return finding


def _confidence(case: Case, found: list[WaitChain], chain: WaitChain) -> Confidence:
    is_seen = chain.worker is not None and chain.end not in (End.UNSEEN, End.IDLE_SERVER) and not chain.rank.busy
    is_seen = is_seen and not (chain.to_a_server and (chain.guessed or servers.may_be_slow(chain)))
    return "high" if is_seen and holds_the_job_up(case, found) else "medium"


def _sample_index(case: Case, worker: Actor) -> int | None:
    """What the user's own dataset was asked for, which a Subset has translated. Or else what the loader asked for."""
    asked: list[tuple[int, str]] = []
    for position, frame in enumerate(worker.frames):
        scope = case.code.scope_of(frame) if frame.function == "__getitem__" else None
        if scope and frameworks.is_user_code(frame):
            asked.insert(0, (position, "".join(scope.parameters[1:2])))
        elif frame.short_file.endswith("_utils/fetch.py"):
            asked.append((position, "idx"))
    values = (worker.variables.get(position, {}).get(name) for position, name in asked)
    return next((value.scalar for value in values if value and type(value.scalar) is int), None)


def _sample(chain: WaitChain, index: int | None) -> list[str]:
    worker = chain.worker
    if worker is None or (index is None and not worker.thread.files):
        return []
    sample = "a sample" if index is None else f"sample {index}"
    files = f" Its variables name {listed(worker.thread.files)}." if worker.thread.files else ""
    return [f"Worker {worker.process.pid} of rank {chain.rank.id} is loading {sample}.{files}"]


def _mend_the_worker(case: Case, chain: WaitChain) -> list[Fix]:
    if chain.to_a_server:
        return servers.fixes(case, chain)
    channel = chain.last.channel
    if channel and channel.kind == "fifo" and not wording.other_end(chain.last):
        detail = "Or start the program that should write it, and this run goes on."
        return [Fix(f"Put an ordinary file in place of the named pipe {channel.path}.", detail, "A restart.")]
    if found := io.fixes(chain) or threads.fixes(case, chain) or io.for_a_child(chain):
        return found
    if chain.end is End.NATIVE_LOCK and chain.last.process.forked:
        return no_loader_workers(case) or [threads.spawn(case, chain)]
    if chain.end is End.SLEEPS:
        title = "Limit how long the worker waits or retries, and then take another sample."
        detail = "Do not skip the batch: every rank has to take the same number of steps."
        return [Fix(title, detail, "A sample may be seen twice.")]
    return no_loader_workers(case) or [NO_WORKERS]


def _loader_timeout(case: Case, chain: WaitChain) -> list[Fix]:
    frames = zip(chain.rank.frames, chain.rank.variables, strict=True)
    waits = (own for frame, own in frames if awaits_batch(frame))
    if trainer_options(case):  # the Trainer makes the loader, and has no argument for this
        return []
    if any("timeout" in own and own["timeout"].scalar not in (None, LOADER_CHECK_SECONDS) for own in waits):
        return []
    made = threads.loader_call(case)
    edit = edits.with_keyword(case.code, *made, "timeout", _TIMEOUT_SECONDS) if made else None
    example = [] if edit else [f"DataLoader(..., timeout={_TIMEOUT_SECONDS})"]
    title = "Give the DataLoader a timeout, to get an error in place of a hang."
    return [Fix(title, "", "A batch that is merely that slow ends the job.", [edit] if edit else [], example)]


_hint = Hints(ID, "A worker that is stuck, or very slow, never hands over its batch.", [NO_WORKERS])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    if case.logs.events("loader-timeout"):
        yield _hint(
            case, Support.STATED, "A DataLoader gave up waiting for its worker.", case.logs.ids_in("loader-timeout")
        )
    ranks = held(case, root, Held.LOADER)
    if fetching_worker(case):
        yield _hint.of_the_worker(
            case, root, Support.SHOWN if ranks else Support.POSSIBLE if case.readable else Support.HINTED
        )
    elif ranks:
        yield _hint.of_ranks(case, Support.SHOWN, ranks, "waiting for a DataLoader worker")
    elif ranks := held(case, root, Held.ITERATOR):
        yield _hint.of_ranks(case, Support.HINTED, ranks, "waiting in an iterator for the next batch")
