"""Constructed snapshots: ranks with fewer steps, on the CPU and in the shapes of GPU jobs."""

import pytest

from hangdoc.evidence.values import Value
from hangdoc.evidence.zero3 import Module
from tests.support.constructed import report_of, tensor
from tests.support.scripted import BACKWARD, DDP, REDUCING, Script, at, batches, ends

ID = "uneven-steps"
LOOP = """
    def main(who, loader):
        for step, batch in enumerate(tqdm(loader)):  # loop
            {early}
            loss = net(batch)
            loss.backward()  # backward
            print(loss.item())  # prints
        dist.barrier()  # after
"""


def loop(*early):
    return Script(LOOP.format(early="\n            ".join(early)))


def test_the_ranks_that_ran_out_may_be_the_majority():
    short = at("after", "barrier", step=4, loader=batches(5))
    places = [short, at("backward", REDUCING, step=5, loader=batches(6)), short]
    assert loop("pass").first(*places) == (ID, "high", [0, 2], "loop")


def test_equal_lengths_and_no_way_out_is_something_else():
    assert loop("if step > 99: break").first(*ends(7, 7)) == ("collective-mismatch", "medium", [1], "after")


def test_the_round_tells_a_skip_from_a_break():
    script = loop("if bad(batch):  # skips", "    continue", "if late():  # leaves", "    break")
    assert script.first(*ends(7, 7)) == (ID, "high", [1], "skips")
    assert script.first(*ends(3, 3)) == (ID, "high", [1], "leaves")


def test_two_ways_to_skip_are_both_mended_and_neither_is_blamed():
    script = loop("if bad(batch):", "    continue", "try:", "    check(batch)", "except ValueError:", "    continue")
    assert script.first(*ends(7, 7)) == (ID, "high", [1], "loop")
    fixed = script.fixed(*ends(7, 7))
    assert "if on_any_rank(bad(batch)):" in fixed and "on_any_rank(True)\n            continue" in fixed


@pytest.mark.parametrize("way", ["continue", "break", "return"])
def test_a_step_left_out_by_rank_is_a_step_and_not_a_conditional_collective(way):
    script = loop("if who == 1 and step == 3:  # if", f"    {way}")
    assert script.first(*(ends(7, 7) if way == "continue" else ends(3, 3))) == (ID, "high", [1], "if")


def test_a_skip_inside_the_function_that_takes_the_step():
    script = Script("""
        def learn(batch):
            loss = net(batch)
            if loss.isnan():  # if
                return
            loss.backward()  # backward

        def main():
            for step in range(8):
                learn(next(batches))  # calls
            dist.barrier()  # after
    """)
    places = [at("calls backward", REDUCING, step=7, loss=tensor()), at("after", "barrier", step=7)]
    assert script.first(*places) == (ID, "high", [1], "if")


def test_a_loop_that_only_some_ranks_entered_is_a_mismatch():
    script = Script("""
        def main(loader):
            if improved():
                for batch in loader:
                    dist.all_reduce(total)  # inside
            dist.barrier()  # after
    """)
    places = [at("inside", "all_reduce", loader=batches(8)), *[at("after", "barrier")] * 2]
    assert script.first(*places)[::2] == ("collective-mismatch", [0])


def test_gpu_ranks_rest_after_backward():
    places = [at("prints", step=5, loader=batches(6)), at("after", "barrier", step=4, loader=batches(5))]
    assert loop("pass").first(*places, gpu=True) == (ID, "high", [1], "loop")
    assert "device=torch.cuda.current_device()" in loop("pass").fixed(*places, gpu=True)


def test_gpu_ranks_without_lengths_leave_a_doubt():
    assert loop("pass").first(at("prints", step=5), at("after", "barrier", step=4), gpu=True)[:3] == (ID, "medium", [1])


def test_gpu_rank_that_has_gone_on_to_exit():
    script = Script("""
        def main(loader):
            for batch in loader:  # loop
                net(batch).backward()  # backward
            dist.destroy_process_group()  # exits
    """)
    places = [at("backward", BACKWARD, loader=batches(6)), at("exits", "destroy_process_group", loader=batches(5))]
    assert script.first(*places, gpu=True) == (ID, "high", [1], "loop")


def test_a_loop_further_in_is_not_taken_for_a_later_step():
    script = Script("""
        def encode(batch):
            for number, layer in enumerate(layers):
                batch = layer(batch).item()  # layer

        def main():
            for step in range(8):
                if unwell():
                    continue
                encode(batch).backward()  # calls
    """)
    assert script.first(*(at("calls layer", step=3, number=n) for n in (0, 2)), gpu=True)[1] == "low"


OUT_OF_MEMORY = Script("""
    def main(net, loader):
        for step, batch in enumerate(loader):
            try:
                loss = net(batch)
                loss.backward()  # backward
                optimizer.step()
            except torch.OutOfMemoryError:  # catches
                continue
        dist.barrier()  # after
""")


def with_values(places, **values):
    for place in places:
        place.variables |= values
    return places


def test_under_ddp_gradients_are_averaged_once_no_rank_has_run_out_of_memory():
    fixed = OUT_OF_MEMORY.fixed(*with_values(ends(7, 7), net=DDP), kind="ddp")
    order = ["net.module(batch)", "backward()", "if on_any_rank(False)", "all_reduce(weight.grad", "optimizer.step()"]
    assert sorted(order, key=fixed.index) == order
    assert fixed.endswith("net.zero_grad()\n            on_any_rank(True)\n            continue\n    dist.barrier()")


@pytest.mark.parametrize("kind", ["fsdp", "fsdp2", "zero1", "zero2"])
def test_no_edit_skips_an_error_between_a_sharded_models_collectives(kind):
    places = with_values(ends(7, 7), net=Value("module", "Net", path=""))
    assert OUT_OF_MEMORY.first(*places, kind=kind) == (ID, "high", [1], "catches")
    fixes = report_of(OUT_OF_MEMORY.snapshot(*places, kind=kind))["findings"][0]["fixes"]
    assert fixes[0]["title"].startswith("Decide before the forward pass")
    assert not any(fix["edits"] for fix in fixes)


def test_batch_norm_that_syncs_rules_out_going_around_ddp():
    snapshot = OUT_OF_MEMORY.snapshot(*with_values(ends(7, 7), net=DDP), kind="ddp", parts=["norm"])
    snapshot.models["net"].modules[1] = Module("norm", "SyncBatchNorm", 0)
    assert report_of(snapshot)["findings"][0]["fixes"][0]["title"].startswith("Decide before the forward pass")


def test_under_accelerate_the_vote_is_its_gather():
    places = with_values(ends(7, 7), helper=Value("object", "Accelerator"))
    fixed = loop("if bad(batch):", "    continue").fixed(*places, gpu=True)
    assert "device=helper.device" in fixed and "helper.gather(vote)" in fixed


@pytest.mark.parametrize(
    ("name", "inner", "step"), [("n", "optimizer.step()", None), ("epoch", "fit()", None), ("n", "pass", 2)]
)
def test_an_epoch_is_not_given_as_the_step(name, inner, step):
    script = Script(f"""
        def train():
            for batch in loader:
                {inner}

        def main():
            for {name} in range(9):
                train()
                dist.barrier()  # waits
    """)
    assert report_of(script.snapshot(*[at("waits", "barrier", **{name: 2})] * 2))["step"] == step
