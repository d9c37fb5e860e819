"""Sends and receives wait in a cycle."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts.calls import in_a_transfer
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, are, named, sentence
from hangdoc.diagnose.facts.layout import in_a_schedule
from hangdoc.diagnose.facts.transfers import Transfer, is_transfer, peer_of, transfer_of
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings import chain, draft
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.findings.hints import Hints, of_a_check
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.frameworks.names import SENDS
from hangdoc.diagnose.model.ops import TRANSFERS
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Edit, Finding, Fix, Hint, Link, Support
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.source.syntax import argument, called_name, names_in
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.values import MASK

ID = "p2p-deadlock"
TRAITS = Traits(Tier.CALL, reads_calls=True)
_MAX_LINKS = 6
_WHY = "A receive ends only when its peer sends, and a send may not end until its peer receives."
ORDER = Fix(
    "Order the calls: even ranks send and then receive, odd ranks receive and then send.",
    "If what a rank sends depends on what it receives, one rank must start by sending.",
    "The transfers take turns.",
)
_ONE_SCHEDULE = Fix(
    "Make the same calls of the schedule on every stage.",
    "All must train or evaluate together, with the same schedule and number of microbatches.",
    "None.",
)


def check(case: Case) -> Finding | None:
    if stages := _of_stages(case):
        return stages
    found = (transfer_of(case, rank) for rank in case.waiting if rank.rank.rank is not None and not rank.busy)
    transfers = {transfer.rank.id: transfer for transfer in found if transfer}
    cycle = _cycles(case, transfers) or _all_receive(case, list(transfers.values()))
    if not cycle:
        return None
    ranks = [rank for rank in case.readable if any(transfer.rank is rank for transfer in cycle)]
    ways = {transfer.sends for transfer in cycle}
    how = (
        "all send first" if ways == {True} else "all receive first" if ways == {False} else "their calls do not pair up"
    )
    finding = draft.new_finding(
        ID,
        "medium" if any(map(partial(_is_unsure, case), cycle)) else "high",
        f"{sentence(named(ranks))} wait for each other in a cycle: {how}.",
        _WHY,
        case,
        ranks,
    )
    if (level := cycle[0].level) and (call := cycle[0].call):
        draft.point_at(finding, case, level.scope.location(call.lineno))
    finding.chain = [*chain_start(case, draft.ids(ranks)), *map(_link, cycle[:_MAX_LINKS])]
    if cycle[_MAX_LINKS:]:
        finding.chain.append(Link(f"{len(cycle) - _MAX_LINKS} more ranks", "wait in the same way"))
    if any(transfer.returned for transfer in cycle):
        finding.evidence.append("On a GPU these calls return at once, so only the source shows their order.")
    together = _together(case, cycle)
    finding.fixes = [together, ORDER] if together.edits else [ORDER, together]
    return finding


def _is_unsure(case: Case, transfer: Transfer) -> bool:
    return transfer.returned or (transfer.rank.ran_on_to is not None and not wait_graph(case).deadlocks)


def _of_stages(case: Case) -> Finding | None:
    """A schedule orders its own transfers, so its stages must be running different ones."""
    knots = wait_graph(case).knots if case.layout.is_divided else []
    ids = frozenset(id for knot in knots if all(_between_stages(case.by_id[id]) for id in knot) for id in knot)
    ranks = [rank for rank in case.readable if rank.id in ids]
    if not ranks:
        return None
    finding = draft.new_finding(
        ID,
        "high" if case.all_at_their_ops else "medium",
        f"The stages on {named(ranks)} wait for each other, {activities(case, ranks)}.",
        "A schedule's sends and receives pair up only while every stage runs the same schedule.",
        case,
        ranks,
    )
    inside = chain.links(case, {id: wait_graph(case).waits[id].on & ids for id in ids})
    finding.chain, finding.fixes = [*chain_start(case, list(ids)), *inside], [_ONE_SCHEDULE]
    return finding


def _between_stages(rank: RankState) -> bool:
    return in_a_transfer(rank) and in_a_schedule(rank)


def _cycles(case: Case, transfers: dict[str, Transfer]) -> list[Transfer]:
    """The members of all cycles, each in the order of its waits."""
    graph, found = wait_graph(case), dict[str, Transfer]()
    for knot in graph.knots:
        at = knot[0]
        while at not in found and all(id in transfers and graph.waits[id].certain for id in knot):
            found[at] = transfers[at]
            at = min(graph.waits[at].on)
    return list(found.values())


def _all_receive(case: Case, transfers: list[Transfer]) -> list[Transfer]:
    """From any rank, so that no cycle shows."""
    everyone = case.sees_everything and len(transfers) == len(case.ranks) > 1
    return transfers if everyone and not any(transfer.sends or transfer.returned for transfer in transfers) else []


def _link(transfer: Transfer) -> Link:
    peer = "any rank" if transfer.peer is None else f"rank {transfer.peer}"
    tag = f", with tag {transfer.tag}" if transfer.tag else ""
    return draft.link([transfer.rank], f"waits to {'send to' if transfer.sends else 'receive from'} {peer}{tag}")


def _together(case: Case, cycle: list[Transfer]) -> Fix:
    sites = {transfer.call: transfer for transfer in cycle}
    batches = [_batched(case, transfer) for transfer in sites.values()]
    fits = all(batches) and len({transfer.sends for transfer in cycle}) == 1
    written = edits.merged([edit for batch in batches for edit in batch]) if fits else []
    example = [
        "pair = [dist.P2POp(dist.isend, outgoing, right), dist.P2POp(dist.irecv, incoming, left)]",
        "for request in dist.batch_isend_irecv(pair):",
        "    request.wait()",
    ]
    return Fix(
        "Start the send and the receive together, with batch_isend_irecv.",
        "",
        "Both buffers are in use at once.",
        edits=written,
        example=[] if written else example,
    )


def _batched(case: Case, transfer: Transfer) -> list[Edit]:
    """The call waits for its counterpart further down the block, if nothing between them needs its buffer."""
    if transfer.level is None or transfer.call is None or called_name(transfer.call) not in ("send", "recv"):
        return []
    scope, first = transfer.level.scope, transfer.call
    statement = scope.statement_of(first)
    later = scope.following(statement)
    calls = (each.value for each in later if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call))
    second = next(filter(is_transfer, calls), None)
    buffer = argument(first, "tensor", 0)
    if (
        second is None
        or buffer is None
        or not isinstance(statement, ast.Expr)
        or {called_name(first), called_name(second)} != {"send", "recv"}
    ):
        return []
    last = scope.statement_of(second)
    users = [argument(second, "tensor", 0) or second, *filter(_may_use_it, later[: later.index(last)])]
    if any(names_in(buffer) & names_in(each) for each in users):
        return []
    assert isinstance(first.func, ast.Attribute)
    dist, operations = ast.unparse(first.func.value), [_operation(first), _operation(second)]
    if None in operations or MASK in str(operations):
        return []
    kept = [f"first_half = {operations[0]}"]
    started = [f"for request in {dist}.batch_isend_irecv([first_half, {operations[1]}]):", "    request.wait()"]
    return [
        edits.replace_statement(case.code, scope, statement, kept),
        edits.replace_statement(case.code, scope, last, started),
    ]


def _may_use_it(statement: ast.stmt) -> bool:
    """But for making a buffer of the same shape."""
    made = statement.value if isinstance(statement, ast.Assign) else None
    return not (isinstance(made, ast.Call) and called_name(made).endswith("_like"))


def _operation(call: ast.Call) -> str | None:
    assert isinstance(call.func, ast.Attribute)
    dist, tensor, peer = ast.unparse(call.func.value), argument(call, "tensor", 0), peer_of(call)
    if tensor is None or peer is None:
        return None
    options = {"group": argument(call, "group", 2), "tag": argument(call, "tag", 3)}
    rest = "".join(f", {name}={ast.unparse(value)}" for name, value in options.items() if value)
    start = "isend" if called_name(call) in SENDS else "irecv"
    return f"{dist}.P2POp({dist}.{start}, {ast.unparse(tensor)}, {ast.unparse(peer)}{rest})"


_hint = Hints(ID, _WHY, [ORDER])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    if root.at is At.CIRCLE and root.op and root.op.is_transfer:
        hint = _hint(
            case,
            Support.SHOWN,
            f"{sentence(name_ranks(root.ids))} wait for each other in sends and receives.",
            root.ids,
        )
        hint.finding.chain = chain.links(case, {id: wait_graph(case).waits[id].on for id in root.ids})
        yield hint
    if root.at in (At.ABSENT, At.BEHIND) or (root.op and root.op.is_recorded):
        return
    yield from of_a_check(check(case), Support.SHOWN)
    # For stacks and logs that do not show the peer. If nobody sends, or nobody receives, none of these calls can end.
    ranks = [rank for rank in case.ranks if rank.waits and rank.operation in TRANSFERS]
    if ranks[1:] and all(rank.waits for rank in case.readable):
        one_way = len({rank.operation for rank in ranks}) == 1
        summary = (
            f"{are(draft.ids(ranks))} in {ranks[0].operation}, and no rank is seen in the call that would answer them."
        )
        summary = summary if one_way else "The ranks' sends and receives may not pair up."
        doubt = "A rank that is not in the files may yet answer."
        yield _hint(case, Support.HINTED if one_way else Support.POSSIBLE, summary, draft.ids(ranks), doubt)
