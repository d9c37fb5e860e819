"""Constructed snapshots: the user's line is on no stack, and a Trainer's state or the recorder leads to it."""

import ast
import re

import pytest

from hangdoc.evidence.history import History, IssuedOp
from hangdoc.evidence.lifecycle import ExitedRank
from hangdoc.evidence.snapshot import Frame, MissingRanks, Rank, Snapshot
from hangdoc.evidence.trainer import Hook, Trainer
from hangdoc.evidence.values import Value
from tests.support.constructed import SCRIPT, c10d, library, recorded, report_of
from tests.support.scripted import REDUCING, Script, at

UNEVEN, CONDITIONAL, MISMATCH = "uneven-steps", "rank-conditional-collective", "collective-mismatch"
FIT = library("lightning/pytorch/trainer/trainer.py", "fit")
STEPPING = [*REDUCING, library("lightning/pytorch/loops/training_epoch_loop.py", "advance"), FIT]
AGREES = "run.should_stop = run.strategy.reduce_boolean_decision(run.should_stop, all=False)"


def callback(*body, hook="on_train_batch_end(self, run, task, outputs, batch, number)", more=()):
    lines = ["class Watch:", f"    def {hook}:", *(f"        {line}" for line in body)]
    return Script("\n".join([*lines, *(f"    {line}" for line in more), "def main():", "    fit()  # fits"]))


def with_trainers(script, places, states, kind="lightning"):
    snapshot = script.snapshot(*places, kind="ddp")
    methods = ast.parse("\n".join(script.lines)).body[0].body
    hooks = [Hook(SCRIPT, method.lineno, 0) for method in methods]
    for rank, state in zip(snapshot.ranks, states, strict=True):
        rank.trainer = Trainer(kind, hooks=hooks, owners=[Value("object", "Watch")], **{"steps": 4, **state})
    return snapshot


def stopped(script, flags=("should_stop",)):
    """Rank 1 has left the loop."""
    places = [at("fits", STEPPING), at("fits", [c10d("barrier"), FIT])]
    return with_trainers(script, places, [{}, {"flags": list(flags)}])


def test_the_ranks_agree_only_as_often_as_the_flag_can_be_set():
    script = callback("if number % 10 == 0:", "    if outputs.item() < 1:  # if", "        run.should_stop = True")
    assert script.found_in(stopped(script)) == (UNEVEN, "high", [1], "if")
    assert f"= True\n            {AGREES}\n" in script.fixed_for(stopped(script))


def test_a_hooks_own_count_is_not_alike_on_all_ranks():
    script = callback("self.waited += late()", "if self.waited > 3:  # if", "    run.should_stop = True")
    assert script.found_in(stopped(script)) == (UNEVEN, "high", [1], "if")
    assert f"= True\n        {AGREES}\n" in script.fixed_for(stopped(script))
    snapshot = stopped(script)
    snapshot.ranks[1].trainer.owners[0].items = {"waited": Value("int", scalar=0)}  # it was reset since
    assert script.found_in(snapshot) == (UNEVEN, "high", [1], "if")


def test_each_way_out_of_the_hook_asks_once():
    script = callback("if not run.is_global_zero:", "    return", "if late():", "    run.should_stop = True")
    fixed = script.fixed_for(stopped(script))
    assert f"    {AGREES}\n            return\n" in fixed and f"= True\n        {AGREES}\n" in fixed


def test_a_flag_that_a_helper_sets_is_agreed_in_the_hook():
    more = ["def halt(self, trainer):", "    trainer.should_stop = True"]
    script = callback("if late():  # if", "    self.halt(run)", more=more)
    assert script.found_in(stopped(script)) == (UNEVEN, "high", [1], "if")
    assert f"self.halt(run)\n        {AGREES}\n" in script.fixed_for(stopped(script))


def test_of_two_lines_that_set_it_neither_is_blamed_for_certain():
    script = callback("if late():", "    run.should_stop = True", "if good(outputs):", "    run.should_stop = True")
    assert script.found_in(stopped(script))[:3] == (UNEVEN, "medium", [1])
    assert script.fixed_for(stopped(script)).count(AGREES) == 2


def test_a_hook_that_one_rank_lacks_gets_no_collective():
    script = callback("if late():  # if", "    run.should_stop = True")
    snapshot = stopped(script)
    snapshot.ranks[0].trainer.hooks = []
    assert script.found_in(snapshot) == (UNEVEN, "high", [1], "if")
    assert script.fixed_for(snapshot) is None


def test_a_flag_that_holds_a_tensor_leaves_a_doubt():
    script = callback("run.should_stop = outputs < 1  # sets")
    snapshot = stopped(script, ())
    snapshot.ranks[1].trainer.unread = ["should_stop"]
    assert script.found_in(snapshot) == (UNEVEN, "medium", [1], "sets")


@pytest.mark.parametrize(
    ("signal", "found"), [(None, (UNEVEN, "medium", [1], "if")), ("SIGKILL", ("rank-died", "high", [1], None))]
)
def test_a_rank_that_has_exited_may_have_been_told_to_stop(signal, found):
    script = callback("if late():  # if", "    run.should_stop = True")
    snapshot = stopped(script)
    del snapshot.ranks[1]
    snapshot.missing, snapshot.departures = [MissingRanks([1], "dead")], [ExitedRank(1, signal=signal)]
    assert script.found_in(snapshot) == found


def test_a_hook_is_not_blamed_while_its_flag_is_not_set():
    script = callback("if late():", "    run.should_stop = True")
    assert script.found_in(stopped(script, ()))[3] == "fits"


@pytest.mark.parametrize(
    ("test", "due", "found"),
    [
        ("state.is_world_process_zero", [], (CONDITIONAL, "high")),
        ("improved()", [], (MISMATCH, "high")),
        ("improved()", ["should_save"], (MISMATCH, "medium")),
    ],
)
def test_a_save_that_one_rank_is_told_to_make(test, due, found):
    hook = "on_step_end(self, args, state, control)"
    script = callback(f"if {test}:  # if", "    control.should_save = True", hook=hook)
    train = library("transformers/trainer.py", "train")
    places = [at("fits", [c10d("barrier"), train]), at("fits", [*REDUCING, train])]
    snapshot = with_trainers(script, places, [{"flags": ["should_save"], "due": due}, {}], "transformers")
    assert script.found_in(snapshot) == (*found, [0], "if")
    assert "control.should_save = any(gather_object([bool(control.should_save)]))" in script.fixed_for(snapshot)


def test_a_test_of_the_rank_above_is_the_cause_and_every_flag_beneath_it_is_agreed():
    body = ["if not state.is_world_process_zero:  # if", "    return"]
    body += ["if asked():", "    control.should_save = True", "if bored():", "    control.should_evaluate = True"]
    script = callback(*body, hook="on_step_end(self, args, state, control)")
    train = library("transformers/trainer.py", "train")
    places = [at("fits", [c10d("barrier"), train]), at("fits", [*REDUCING, train])]
    snapshot = with_trainers(script, places, [{"flags": ["should_save"]}, {}], "transformers")
    assert script.found_in(snapshot) == (CONDITIONAL, "high", [0], "if")
    assert re.findall(r"should_(\w+) = any", script.fixed_for(snapshot)) == ["save", "evaluate"] * 2


def test_without_a_trainers_state_there_is_no_step():
    snapshot = recorded("hook-trainer-stop")
    assert report_of(snapshot)["step"] == 4
    for rank in snapshot.ranks:
        rank.trainer = None
    assert report_of(snapshot)["step"] is None


def reward(*body):
    lines = ["def reward(replies):", "    long = [each for each in replies if len(each) > limit()]"]
    script = Script("\n".join([*lines, *(f"    {line}" for line in body), "def main():", "    train()  # trains"]))
    train = library("transformers/trainer.py", "train")
    gathers = [c10d("all_gather"), library("accelerate/accelerator.py", "gather")]
    snapshot = script.snapshot(at("inside", gathers), at("trains", [c10d("all_reduce"), train]))
    snapshot.stacks[snapshot.ranks[0].samples[-1].threads[0].stack] += [
        train,
        snapshot.stacks[snapshot.ranks[1].samples[-1].threads[0].stack][-1],
    ]
    assert script.found_in(snapshot)[::3] == (MISMATCH, "inside")
    return script.fixed_for(snapshot)


def test_a_gather_of_a_count_goes_before_the_condition():
    fixed = reward(
        "if long:", "    count = torch.tensor([len(long)])", "    print(accelerator.gather(count))  # inside"
    )
    moved = "    count = torch.tensor([len(long)])\n    gathered = accelerator.gather(count)\n"
    assert f"{moved}    if long:\n        print(gathered)\n" in fixed


def test_a_number_is_there_on_every_rank():
    fixed = reward(
        "count = len(long)",
        "if count > 0:",
        "    every = accelerator.gather(torch.tensor(count))  # inside",
        "    print(every)",
    )
    assert "    every = accelerator.gather(torch.tensor(count))\n    if count > 0:\n" in fixed


def test_a_counter_is_a_number():
    counts = ["count = 0", "for each in replies:", "    if odd(each):", "        count += 1"]
    fixed = reward(
        *counts, "if count:", "    every = accelerator.gather(torch.tensor([count]))  # inside", "    print(every)"
    )
    assert "    every = accelerator.gather(torch.tensor([count]))\n    if count:\n" in fixed


def test_a_gather_after_an_early_return_goes_before_it():
    fixed = reward("if not long:", "    return 0", "every = gather_object(long)  # inside", "return len(every)")
    assert "    every = gather_object(long)\n    if not long:\n        return 0\n    return len(every)\n" in fixed


def test_a_summary_that_a_rank_cannot_make_is_gathered_only_when_all_can():
    fixed = reward("if len(long) > 0:", "    every = accelerator.gather(torch.tensor([max(long)]))  # inside")
    assert "all_gather_object(answers, bool(len(long) > 0))\n    if all(answers):\n" in fixed


@pytest.mark.parametrize("given", ["sum(long) / len(long)", "total / count", "torch.stack(kept).mean()"])
def test_what_fails_on_an_empty_list_does_not_leave_the_branch(given):
    fixed = reward(
        "count = len(long)", "if count > 0:", f"    every = accelerator.gather(torch.tensor([{given}]))  # inside"
    )
    assert "    if all(answers):\n        every = " in fixed


def test_no_edit_gathers_tensors_of_different_lengths():
    assert reward("if long:", "    own = torch.tensor(long)", "    every = accelerator.gather(own)  # inside") is None


def crashed(script, *marks):
    """Each rank's last call came from that line, and their sizes differed."""
    lines = [script.line(mark) for mark in marks if mark]
    names = [next(node.name for node in ast.parse("\n".join(script.lines)).body if node.end_lineno >= n) for n in lines]
    calls = (IssuedOp("0", 7, "all_gather", 10 + n, n if mark else None) for n, mark in enumerate(marks))
    ranks = [Rank(str(n), n, source="agent", history=History(calls=[call])) for n, call in enumerate(calls)]
    sites = [Frame(name, SCRIPT, line) for name, line in zip(names, lines, strict=True)]
    return Snapshot(ranks, len(ranks), sources=script.sources, sites=sites, exit_status=1)


SAVES = """
    def keep(state):
        dcp.save(state, checkpoint_id=path)  # saves

    def main():
        for step in range(9):
            net(batch).backward()  # trains
            if {test}:  # if
                keep(state)
"""


def test_after_a_crash_the_condition_on_the_rank_is_found_in_the_caller():
    script = Script(SAVES.format(test="not dist.is_initialized() or dist.get_rank() == 0"))
    assert script.found_in(crashed(script, "saves", None)) == (CONDITIONAL, "high", [0], "if")
    assert script.fixed_for(crashed(script, "saves", None)).endswith("backward()\n        keep(state)")


def test_after_a_crash_calls_from_unknown_lines_get_no_advice_to_pad():
    (finding,) = report_of(crashed(Script(SAVES.format(test="due()")), None, None))["findings"]
    assert [fix["title"] for fix in finding["fixes"]] == ["Make the same calls in the same order on every rank."]


def test_after_a_crash_a_condition_on_data_picks_the_side():
    script = Script(SAVES.format(test="improved()"))
    assert script.found_in(crashed(script, "saves", "trains"))[:3] == (MISMATCH, "medium", [0])
