"""Constructed snapshots: collectives under a condition on the rank, on the CPU and in the shapes of GPU jobs."""

import pytest

from hangdoc.evidence.values import Value
from tests.support.constructed import SYNCHRONIZE, library, report_of, tensor
from tests.support.scripted import BACKWARD, MODEL, Script, at

ID = "rank-conditional-collective"
GUARDED = """
    {before}
    def main(who, args):
        {setup}
        for step in range(9):
            if {test}:  # if
                dist.all_reduce(total)  # inside
            dist.barrier()  # after
"""


def one_inside(**variables):
    return [
        at("inside", "all_reduce", who=0, step=3, **variables),
        *(at("after", "barrier", who=n, step=3) for n in (1, 2)),
    ]


@pytest.mark.parametrize(
    ("before", "setup", "test"),
    [
        ("", "pass", "who == 0"),
        ("", "pass", "not who"),
        ("", "pass", "who in (-1, 0)"),
        ("", "pass", "who % 8 == 0 and step % 3 == 0"),
        ("", "pass", "torch.distributed.get_rank() == 0"),
        ("", "pass", "int(os.environ['RANK']) == 0"),
        ("", "pass", "args.local_rank in [-1, 0]"),
        ("", "pass", "accelerator.is_main_process"),
        ("", "boss, verbose = who == 0, True", "boss"),
        ("BOSS = int(os.environ.get('RANK', 0)) == 0", "pass", "BOSS"),
        ("def first(): return dist.get_rank() == 0", "pass", "first()"),
        ("def below(n, limit): return n < limit", "pass", "below(who, 1)"),
    ],
)
def test_the_rank_is_known_in_any_guise(before, setup, test):
    script = Script(GUARDED.format(before=before, setup=setup, test=test))
    assert script.first(*one_inside()) == (ID, "high", [0], "if")


@pytest.mark.parametrize(
    ("setup", "test"),
    [
        ("rank = measure()", "rank < 3"),
        ("score = scores[who]", "score > 0.5"),
        ("score = 0.9 if who == 0 else 0.1", "score > 0.5"),
        ("pass", "args.local_rank != -1 and improved()"),
    ],
)
def test_a_condition_on_data_is_a_mismatch(setup, test):
    script = Script(GUARDED.format(before="", setup=setup, test=test))
    assert script.first(*one_inside())[::2] == ("collective-mismatch", [0])


def test_the_ranks_inside_may_be_the_majority():
    script = Script(GUARDED.format(before="", setup="pass", test="who != 0"))
    places = [at("after", "barrier", who=0), *(at("inside", "all_reduce", who=n) for n in (1, 2))]
    assert script.first(*places) == (ID, "high", [1, 2], "if")


def test_a_subgroup_of_just_the_ranks_inside_is_not_blamed():
    script = Script(GUARDED.format(before="", setup="pass", test="who < 2").replace("(total)", "(total, SUM, pair)"))
    pair = {"group": Value("object", "ProcessGroup", members=[0, 1], group="1")}
    places = [
        *(at("inside", "all_reduce", pair, who=n) for n in (0, 1)),
        at("after", "barrier", who=2, pair=pair["group"]),
    ]
    assert script.first(*places)[:3] == ("unknown", "low", [2])


def test_ranks_that_let_another_go_first_are_not_blamed():
    script = Script("""
        def main(who):
            if who != 0:
                dist.barrier()  # waits
            dist.all_reduce(size)  # between
            if who == 0:
                dist.barrier()
    """)
    places = [at("between", "all_reduce", who=0), *(at("waits", "barrier", who=n) for n in (1, 2))]
    assert script.first(*places)[2:] == ([0], "between")


SAVES = Script("""
    def save(net, who, path):
        if who != 0:  # if
            return
        torch.save(net.state_dict(), path)  # gathers

    def main(who):
        for step in range(9):
            loss.backward()  # backward
            save(net, who, path)  # calls
""")


def test_an_early_return_gets_the_call_and_not_the_write():
    places = [
        at("calls gathers", "all_gather", who=0, net=MODEL),
        *(at("backward", "all_reduce", who=n) for n in (1, 2)),
    ]
    assert SAVES.first(*places, kind="fsdp") == (ID, "high", [0], "if")
    assert "    state = net.state_dict()\n    if who == 0:\n        torch.save(state, path)\n" in SAVES.fixed(
        *places, kind="fsdp"
    )


def test_a_helper_that_writes_is_not_run_on_every_rank():
    script = Script("""
        def keep(weights, path):
            state = weights.state_dict()  # gathers
            torch.save(state, path)

        def main(who):
            if who == 0:
                keep(net, path)  # calls
            dist.barrier()  # after
    """)
    places = [at("calls gathers", "all_gather", who=0, net=MODEL), at("after", "barrier", who=1)]
    assert "    else:\n        net.state_dict()\n" in script.fixed(*places, kind="fsdp")


def test_a_collective_that_the_other_arm_has_is_not_added_again():
    script = Script("""
        def main(who):
            if who == 0:  # if
                dist.all_reduce(total)  # inside
                dist.barrier()
            else:
                dist.barrier()  # other
    """)
    places = [at("inside", "all_reduce", who=0), at("other", "barrier", who=1)]
    assert script.first(*places) == (ID, "high", [0], "if")
    assert script.fixed(*places).endswith("else:\n        dist.all_reduce(total)\n        dist.barrier()")


def test_nothing_is_pasted_where_the_rest_of_the_condition_is_each_ranks_own():
    script = Script(GUARDED.format(before="", setup="pass", test="who == 0 and loss < best"))
    assert script.fixed(*one_inside(loss=tensor())) is None


def test_a_wait_for_a_dtensor_beneath_the_dispatcher():
    frames = {
        "_ops": "redispatch",
        "_library/autograd": "autograd_impl",
        "distributed/_functional_collectives": "wait_tensor",
    }
    waits = [library(f"torch/{file}.py", function) for file, function in frames.items()]
    assert SAVES.first(at("calls gathers", waits, who=0), at("backward", "all_reduce", who=1)) == (
        ID,
        "high",
        [0],
        "if",
    )


def test_lightnings_decorator():
    script = Script("""
        @rank_zero_only  # decorator
        def report():
            dist.barrier()  # inside

        def main():
            report()  # calls
            dist.all_reduce(total)  # after
    """)
    assert script.first(at("calls inside", "barrier"), at("after", "all_reduce")) == (ID, "high", [0], "decorator")
    assert script.fixed(at("calls inside", "barrier"), at("after", "all_reduce")).startswith("def report():")


LOGS = """
    def main(who):
        for step in range(9):
            loss.backward()  # backward
            if who == 0:  # if
                {call}
                print(loss.item())  # prints
            seen = tokens.item()  # counts
"""


def test_gpu_rank_that_rests_after_its_collective():
    script = Script(LOGS.format(call="dist.all_reduce(loss)"))
    places = [at("prints", who=0, step=3), *(at("backward", BACKWARD, who=n, step=4) for n in (1, 2))]
    assert script.first(*places, gpu=True) == (ID, "medium", [0], "if")
    assert script.first(*(at("counts", who=n, step=3) for n in range(3)), gpu=True) == (ID, "medium", [0], "if")


def test_gpu_rank_that_only_prints_is_not_blamed():
    script = Script(LOGS.format(call="pass"))
    places = [at("prints", who=0, step=3), *(at("counts", who=n, step=3) for n in (1, 2))]
    assert script.first(*places, gpu=True)[:2] == ("unknown", "low")


def test_gpu_rank_that_waits_on_the_device_inside_a_save():
    places = [at("calls gathers", [SYNCHRONIZE], who=0, net=MODEL), at("backward", BACKWARD, who=1)]
    assert SAVES.first(*places, gpu=True, kind="fsdp") == (ID, "high", [0], "if")
    assert SAVES.first(*places, gpu=True, kind="ddp")[:3] == ("unknown", "low", [0, 1])


def mended(*body, test="who == 0", kind=None):
    """Rank 0 is in the line marked `inside`."""
    lines = ["def main(who, net):", "    for step in range(9):", f"        if {test}:"]
    script = Script("\n".join([*lines, *(f"            {line}" for line in body), "        dist.barrier()  # after"]))
    places = [at("inside", "all_gather", who=0, step=3, net=MODEL), at("after", "barrier", who=1, step=3, net=MODEL)]
    fixed = script.fixed(*places, kind=kind)
    return fixed and [line[8:] for line in fixed.split("\n")[2:-1]]


def test_the_call_leaves_the_branch_and_the_printing_stays():
    body = ["print(step)", "own = loss.detach()", "every = accelerator.gather(own)  # inside", "print(every)"]
    moved = ["own = loss.detach()", "every = accelerator.gather(own)"]
    assert mended(*body) == ["if who == 0:", "    print(step)", *moved, "if who == 0:", "    print(every)"]


def test_the_rest_of_the_condition_stays_above_the_call():
    fixed = mended("accelerator.save_state(path)  # inside", test="step % 3 == 0 and who == 0")
    assert fixed == ["if step % 3 == 0:", "    accelerator.save_state(path)"]


def test_a_call_within_a_print_gets_a_line_of_its_own():
    fixed = mended('print("…", accelerator.gather(loss).mean())  # inside')
    assert fixed == ["gathered = accelerator.gather(loss)", "if who == 0:", '    print("…", gathered.mean())']


def test_save_pretrained_is_told_which_rank_writes():
    fixed = mended('net.save_pretrained("…")  # inside', kind="fsdp")
    assert fixed == ['net.save_pretrained("…", is_main_process=who == 0)']


@pytest.mark.parametrize(
    ("call", "id"),
    [
        ("dcp.save(state, checkpoint_id=path)", ID),
        ("dcp.save(state, checkpoint_id=path, no_dist=True)", "transport-stall"),
        ("self.log(name, loss, sync_dist=True)", ID),
        ("self.log(name, loss, sync_dist=True, rank_zero_only=True)", "transport-stall"),
    ],
)
def test_a_call_that_says_that_it_is_made_alone_is_not_blamed(call, id):
    places = [at("counts", who=n, step=3) for n in range(3)]
    assert Script(LOGS.format(call=call)).first(*places, gpu=True)[0] == id


def test_only_the_gathering_of_weights_leaves_a_save():
    fixed = mended("plain.save_pretrained(path, state_dict=accelerator.get_state_dict(net))  # inside", kind="fsdp2")
    saves = "    plain.save_pretrained(path, state_dict=state)"
    assert fixed == ["state = accelerator.get_state_dict(net)", "if who == 0:", saves]


def test_no_edit_where_a_second_condition_on_the_rank_would_remain():
    assert mended("if accelerator.is_main_process:", "    accelerator.save_state(path)  # inside") is None


def test_a_helper_that_also_picks_the_steps_is_mentioned():
    helper = "def due(step): return step % 3 == 0 and dist.get_rank() == 0"
    snapshot = Script(GUARDED.format(before=helper, setup="pass", test="due(step)")).snapshot(*one_inside())
    assert "also picks the steps" in report_of(snapshot)["findings"][0]["fixes"][0]["detail"]


KEEPER = """
    class Keeper:
        def __init__(self, number):
            self.writes = number == 0

        def write(self, state):
            dist.all_reduce(state)  # inside
            torch.save(state, path)
            {last}

        def keep(self, state):
            if self.writes:  # if
                self.write(state)  # calls

    def main(who):
        keeper = Keeper({given})
        for step in range(9):
            keeper.keep(state)  # keeps
            dist.barrier()  # after
"""
IN_THE_KEEPER = [at("keeps calls inside", "all_reduce", step=3), at("after", "barrier", step=3)]


@pytest.mark.parametrize(("given", "cause"), [("dist.get_rank()", ID), ("count_files()", "collective-mismatch")])
def test_the_rank_is_followed_into_the_object_that_was_given_it(given, cause):
    assert Script(KEEPER.format(given=given, last="")).first(*IN_THE_KEEPER)[0] == cause


def test_a_helper_that_gathers_and_writes_tests_the_rank_between_the_two():
    fixed = Script(KEEPER.format(given="dist.get_rank()", last="")).fixed(*IN_THE_KEEPER)
    assert "all_reduce(state)\n        if not self.writes:\n            return\n        torch.save" in fixed
    assert "def keep(self, state):\n        self.write(state)\n" in fixed


def test_no_rank_leaves_a_helper_before_it_has_switched_the_model_back():
    assert "return" not in Script(KEEPER.format(given="dist.get_rank()", last="net.train()")).fixed(*IN_THE_KEEPER)
