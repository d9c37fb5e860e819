"""For a chain that leads into a companion."""

from __future__ import annotations

from dataclasses import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.local import wording
from hangdoc.diagnose.facts.local.wait_chain import End, Wait, WaitChain
from hangdoc.diagnose.fixes.local import io, threads
from hangdoc.diagnose.model.result import Fix


def may_be_slow(chain: WaitChain) -> bool:
    """A pause, or a wait for something out of sight, is also how a server looks that is going to answer."""
    call = chain.last.call
    if wording.waits_for_its_client(chain):
        return False
    return chain.end in (End.SLEEPS, End.SPINS, End.AWAITS, End.IO, End.LOCK_FILE) or bool(call and call.timed)


def fixes(case: Case, chain: WaitChain) -> list[Fix]:
    step = chain.to_a_server
    assert step
    pid = step.awaited.process.pid
    cost = "Its state, and the requests of its other clients. The rank's call raises an error."
    restart = Fix("End the server, and start it again.", "", cost, example=[chain.host.command(f"kill {pid}")])
    for_the_rank = io.for_a_socket(replace(chain, last=step.actor)) if step.wait is Wait.SERVER else []
    timeout = [fix for fix in for_the_rank if "timeout" in fix.title]
    return [_in_the_server(case, chain), *timeout, *([] if chain.end is End.STOPPED else [restart])]


def _in_the_server(case: Case, chain: WaitChain) -> Fix:
    if wording.waits_for_its_client(chain):
        detail = "A missing newline, a length that is too large, or data that was not flushed leaves it waiting."
        return Fix("Make the rank send the whole request, as the server expects it.", detail, "A restart.")
    if found := io.fixes(chain) or threads.fixes(case, chain):
        return replace(found[0], title=f"In the server: {found[0].title[0].lower()}{found[0].title[1:]}")
    if chain.end in (End.IDLE_SERVER, End.UNSEEN) or chain.last.shown_frame is None:
        detail = "It may have dropped the request after an error, or be waiting for something that is out of sight."
        return Fix("Look in the server's own log for what became of the request.", detail, "None.")
    detail = "Have it answer with an error when that takes too long."
    return Fix("Find out why the server does not get past this line.", detail, "A restart of the server.")
