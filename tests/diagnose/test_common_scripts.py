"""Constructed snapshots of scripts as people write them: healthy evaluations, early stops, error handlers."""

import ast

import pytest

from hangdoc.diagnose.source.evaluate import literal
from hangdoc.evidence.snapshot import GpuLoad
from tests.support.constructed import MODULE_CALL, report_of, tensor
from tests.support.scripted import BACKWARD, DDP, REDUCING, Script, at, batches, ends

UNEVEN, CONDITIONAL, MISMATCH = "uneven-steps", "rank-conditional-collective", "collective-mismatch"
UNDECIDED = "inconclusive", [("unknown", "low")]


def works(snapshot, *ranks):
    """These ranks' GPUs compute. The others spin in NCCL."""
    for rank in snapshot.ranks:
        for sample in rank.samples:
            sample.gpu = GpuLoad(100, 40 * (rank.rank in ranks), 100)
    return snapshot


def answer(snapshot):
    report = report_of(snapshot)
    assert report["notes"] == []
    return report["verdict"], [(each["id"], each["confidence"]) for each in report["findings"]]


# Healthy jobs


def test_healthy_fsdp_evaluation_with_one_rank_a_batch_ahead():
    """Without backward the order is never cleared. The root has no weights of its own, so it is not in it."""
    script = Script("""
        def forward(self, rows):
            hidden = self.stem(rows)
            longest = hidden.max().item()  # inner
            return self.head(hidden)

        def main(loader):
            for batch in loader:
                scores = metric(net(batch))  # calls
                total += scores.item()  # counts
    """)
    snapshot = script.snapshot(
        at("counts"), at("calls inner"), gpu=True, kind="fsdp2", parts=("stem", "head"), units=[1, 2], ever_ran=[1, 2]
    )
    thread = snapshot.ranks[1].samples[-1].threads[0]
    snapshot.stacks[thread.stack].insert(1, MODULE_CALL)
    snapshot.ranks[0].replicas[0].ran = [1, 2] * 3
    snapshot.ranks[1].replicas[0].ran = [1, 2] * 3 + [1]
    works(snapshot, 0)
    assert answer(snapshot) == UNDECIDED


EVALUATES = """
    def main(who, val_loader):
        for step, batch in enumerate(val_loader):  # loop
            correct += score(net.module.generate(batch)).item()  # scores
        total = torch.tensor(correct).cuda()
        dist.all_reduce(total)
        print(total.item())  # prints
"""


@pytest.mark.parametrize("nvml", [True, False])
def test_healthy_evaluation_of_uneven_shards_without_a_collective_in_the_loop(nvml):
    places = [
        at("scores", who=0, step=5, val_loader=batches(6), net=DDP),
        at("prints", who=1, step=4, val_loader=batches(5), net=DDP),
    ]
    snapshot = Script(EVALUATES).snapshot(*places, gpu=True, kind="ddp")
    assert answer(works(snapshot, 0) if nvml else snapshot) == UNDECIDED


def test_healthy_evaluation_on_rank_0_whose_helper_could_reduce():
    script = Script("""
        def evaluate(model, loader, distributed=False):
            for batch in loader:
                correct += score(model.generate(batch)).item()  # scores
            if distributed:
                dist.all_reduce(correct)
            return correct

        def main(who, loader):
            if who == 0:
                print(evaluate(net.module, loader))  # calls
            dist.barrier()  # after
    """)
    snapshot = script.snapshot(at("calls scores", who=0), at("after", "barrier", who=1), gpu=True, kind="ddp")
    snapshot.ranks[0].samples[-1].threads[0].locals[0] = {"distributed": literal(False)}
    assert answer(works(snapshot, 0)) == UNDECIDED


# Causes that look like others

EPOCHS = """
    def main(who, loader):
        for epoch in range(9):  # epochs
            for step, batch in enumerate(loader):  # loop
                net(batch).backward()  # backward
            val = validate(net)
            {stop}
        dist.barrier()  # after
"""


def stops_early(length, **stopped):
    going = {name: 0 if name == "stale" else 0.4 for name in stopped}
    return [
        at("backward", REDUCING, who=0, epoch=3, step=0, loader=batches(length), **going),
        at("after", "barrier", who=1, epoch=2, step=7, loader=batches(length), **stopped),
        at("backward", REDUCING, who=2, epoch=3, step=0, loader=batches(length), **going),
    ]


@pytest.mark.parametrize("test", ["val > best", "who == 1 and epoch == 2"])
def test_a_break_out_of_the_epochs_with_a_loader_of_unknown_length(test):
    script = Script(EPOCHS.format(stop=f"if {test}:  # if\n                break"))
    assert script.first(*stops_early(None, val=0.9, best=0.4)) == (UNEVEN, "high", [1], "if")


def test_early_stopping_with_patience():
    stop = [
        "if val < best:",
        "    best, stale = val, 0",
        "else:",
        "    stale += 1",
        "if stale >= 2:  # if",
        "    break",
    ]
    script = Script(EPOCHS.format(stop="\n            ".join(stop)))
    assert script.first(*stops_early(8, val=0.9, best=0.4, stale=2)) == (UNEVEN, "high", [1], "if")


STEPS = """
    def main(who, loader, cfg):
        for step, batch in enumerate(loader):  # loop
            {early}
            loss = net(batch)
            loss.backward()  # backward
        dist.barrier()  # after
"""


def steps(*early):
    return Script(STEPS.format(early="\n            ".join(early)))


def test_two_skipped_batches_are_not_blamed_on_a_break():
    """Rank 1's counter is at the last batch, so it did not leave at step 6."""
    script = steps("if bad(batch):  # skips", "    continue", "if time.time() > deadline:  # leaves", "    break")
    assert script.first(*ends(6, 7)) == (UNEVEN, "high", [1], "skips")


@pytest.mark.parametrize("length", [8, None])
@pytest.mark.parametrize(("way", "step"), [("continue", 7), ("break", 3)])
def test_a_fault_under_two_nested_ifs(way, step, length):
    script = steps("if who == 1:  # if", "    if step == 3:  # if", f"        {way}")
    assert script.first(*ends(step, step, (length, length))) == (UNEVEN, "high", [1], "if")


def test_a_count_that_is_0_and_1_on_two_ranks_is_not_the_rank():
    script = Script("""
        def main(who):
            failed = count_unreadable(files)
            if failed > 0:  # if
                dist.all_reduce(total)  # inside
            dist.barrier()  # after
    """)
    places = [at("after", "barrier", who=0, failed=0), at("inside", "all_reduce", who=1, failed=1)]
    assert script.first(*places)[0] == MISMATCH


def test_a_rank_under_no_sync_that_has_every_gradient_is_told_of_both_causes():
    script = Script("""
        def forward(self, rows, extra):
            hidden = self.stem(rows)
            if extra is not None:  # if
                hidden = hidden + self.side(extra)
            return hidden.sum()

        def main(who, loader):
            for step, batch in enumerate(loader):
                tokens += count(batch)
                with nullcontext() if tokens >= budget else net.no_sync():
                    loss = net(*batch)
                    loss.backward()  # backward
                dist.barrier()  # meets
    """)
    places = [at("backward", REDUCING, step=3, net=DDP), at("meets", "barrier", step=3, net=DDP)]
    (found,) = report_of(script.snapshot(*places, kind="ddp", parts=("stem", "side"), gradients=[1, 2]))["findings"]
    assert (found["id"], found["confidence"], found["suspect_ranks"]) == ("unused-parameters", "medium", [1])
    assert "may have made no gradient" in found["summary"] and "no_sync()" in found["explanation"]


@pytest.mark.parametrize("length", [8, None])
def test_the_usual_oom_handler_that_raises_other_errors(length):
    script = Script("""
        def forward(self, rows, extra):
            hidden = self.stem(rows)
            if extra is not None:  # model
                hidden = hidden + self.side(extra)
            return hidden.sum()

        def main(who, loader):
            for step, batch in enumerate(loader):  # loop
                try:
                    loss = net(*batch)
                    loss.backward()  # backward
                except RuntimeError as error:  # oom
                    if "…" in str(error):  # oom
                        continue
                    raise
                optimizer.step()
            dist.barrier()  # after
    """)
    found = script.first(*ends(7, 7, (length, length)), kind="ddp", parts=("stem", "side"))
    assert found == (UNEVEN, "high", [1], "oom")


# Fixes


def test_the_others_do_not_pass_a_gather_list():
    """torch: "Argument ``gather_list`` must NOT be specified on non-destination ranks."""
    script = Script("""
        def main(who, mine):
            if who == 0:
                parts = [torch.zeros_like(mine) for _ in range(world)]
                dist.gather(mine, parts, dst=0)  # inside
            dist.barrier()  # after
    """)
    fixed = script.fixed(at("inside", "gather", who=0), at("after", "barrier", who=1))
    assert fixed is None


def test_a_call_in_a_comprehension_is_moved_with_its_loop():
    script = Script("""
        def main(who, totals):
            if who == 0:
                done = [dist.all_reduce(total) for total in totals]  # inside
            dist.barrier()  # after
    """)
    fixed = script.fixed(at("inside", "all_reduce", who=0), at("after", "barrier", who=1))
    assert "totals):\n    done = [dist.all_reduce(total) for total in totals]\n" in fixed, fixed


def test_the_others_do_not_evaluate_a_loader_that_they_lack():
    script = Script("""
        def evaluate(loader):
            for batch in loader:
                total += score(batch)
            dist.all_reduce(total)  # inside

        def main(who):
            val_loader = make_loader() if who == 0 else None
            if who == 0:
                evaluate(val_loader)  # calls
            dist.barrier()  # after
    """)
    places = [
        at("calls inside", "all_reduce", who=0, val_loader=batches(4)),
        at("after", "barrier", who=1, val_loader=None),
    ]
    fixed = script.fixed(*places)
    assert fixed is None


def test_a_rank_without_the_input_is_not_sent_down_rank_0s_path():
    script = Script("""
        def main(who):
            for step in range(9):
                aux = auxiliary_loss(step)
                if aux is not None:
                    dist.all_reduce(aux)  # inside
                dist.barrier()  # after
    """)
    has = at("inside", "all_reduce", step=3, aux=tensor(1))
    fixed = script.fixed(has, at("after", "barrier", step=3, aux=None), has)
    assert fixed is None
    fixes = report_of(script.snapshot(has, at("after", "barrier", step=3, aux=None), has))["findings"][0]["fixes"]
    assert "zeros of the same shape" in fixes[0]["detail"] and not any("rank 0" in fix["title"] for fix in fixes)


def test_no_vote_that_only_the_rank_with_the_error_asks():
    script = steps(
        "try:",
        "    batch = prepare(batch)",
        "except RuntimeError as error:",
        "    if is_oom(error):",
        "        continue",
        "    raise",
    )
    fixed = script.fixed(*ends(7, 7))
    tree = ast.parse(fixed)
    handled = {node for each in ast.walk(tree) if isinstance(each, ast.ExceptHandler) for node in ast.walk(each)}
    votes = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == "on_any_rank"]
    assert sorted(vote in handled for vote in votes) == [False, True], fixed


def test_the_vote_does_not_meet_the_last_batchs_gradient_sync():
    """After the fix, rank 1 syncs in step 5, its last. Rank 0 does not, and is in step 6's vote."""
    script = Script("""
        def main(loader):
            for step, batch in enumerate(loader):
                syncs = (step + 1) % 4 == 0 or step + 1 == len(loader)
                with nullcontext() if syncs else net.no_sync():
                    net(batch).backward()  # backward
            dist.barrier()  # after
    """)
    places = [at("backward", REDUCING, step=8, loader=batches(9)), at("after", "barrier", step=5, loader=batches(6))]
    fixed = script.fixed(*places, kind="ddp")
    assert fixed is None


def test_the_vote_is_on_the_ranks_own_gpu():
    """As in PyTorch's DDP tutorial, without set_device: "cuda" is GPU 0 on every rank."""
    script = Script("""
        def main(who, loader):
            net = DDP(Net().to(who), device_ids=[who])
            for step, batch in enumerate(loader):
                net(batch.to(who)).backward()  # backward
            dist.barrier()  # after
    """)
    places = [at("backward", BACKWARD, who=0, loader=batches(6)), at("after", "barrier", who=1, loader=batches(5))]
    places[0].variables["net"] = DDP
    assert "device=net.device)" in script.fixed(*places, gpu=True, kind="ddp")


def test_a_buffer_is_not_changed_before_it_is_sent():
    script = Script("""
        def main(who):
            dist.send(mine, 1 - who)  # sends
            mine.zero_()
            dist.recv(theirs, 1 - who)
    """)
    fixed = script.fixed(*(at("sends", "send", {"dst": 1 - n}, who=n) for n in (0, 1)))
    assert fixed is None


# On GPUs


def test_a_barrier_under_a_ranks_own_metric_on_gpus():
    """The barrier blocks the host. The others rest one epoch on, behind their first gradient exchange."""
    script = Script("""
        def main(loader):
            for epoch in range(3):
                for step, batch in enumerate(loader):
                    loss = net(batch)
                    loss.backward()
                    print(loss.item())  # prints
                val = validate(net)
                if val < best:
                    dist.barrier()  # meets
    """)
    better = at("meets", "barrier", epoch=1, step=7, val=0.1, best=0.3, loader=batches(8))
    others = [at("prints", epoch=2, step=0, val=0.5, best=0.3, loader=batches(8))] * 2
    assert script.first(better, *others, gpu=True, kind="ddp")[::2] == (MISMATCH, [0])


# Conditions of any form


@pytest.mark.parametrize("test", ["step >= cfg.get('max_steps', math.inf)", "'labels' not in rows[step]"])
def test_an_operand_with_two_names(test):
    assert steps(f"if {test}:", "    break").first(*ends(5, 4, (6, 5))) == (UNEVEN, "high", [1], "loop")
