"""One rank of the job that benchmarks/agent.py measures: a Llama of 32 layers under ZeRO-3.

The recorder's work is the same at any --width. The narrower the model, the larger its share of a step.
"""

import gc
import json
import os
import sys
import time

import harness
import psutil
import torch
import transformers

MOST_TIMED_PAIRS = 20


def hooks():
    """Each owner and name that the recorder has hooked, with the hook."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    places = [
        (torch.distributed.distributed_c10d, "_hangdoc_rank_not_in_group"),
        (PartitionedParameterCoordinator, "trace_prologue"),
    ]
    found = [(owner, name, getattr(owner, name)) for owner, name in places]
    assert all(hasattr(hook, "__wrapped__") for _, _, hook in found)
    return found


def timed_pairs(hooked, step, count):
    """Steps in which a clock surrounds each hook, or each function that it stands in for. Their difference is the
    recorder's own time. It is far less noisy than whole steps, and blind to what the job then misses in the caches."""
    spent, clock = [0.0, 0.0], time.perf_counter

    def around_a_collective(function):
        def call(group):
            began = clock()
            result = function(group)
            spent[0] += clock() - began
            return result

        return call

    def around_a_module(function):
        def call(coordinator, module):
            began = clock()
            function(coordinator, module)
            spent[1] += clock() - began

        return call

    def measured_step():
        spent[:] = 0.0, 0.0
        return [*step()[0], *spent]

    sys.modules["_hangdoc_agent.recorder"]._CALLER += 1  # the clock's frame
    clocks = (around_a_collective, around_a_module)
    pairs(hooked, step, 1, clocks)  # in which each module finds its caller again
    return pairs(hooked, measured_step, count, clocks)


def pairs(hooked, step, count, wrappers=(lambda hook: hook,) * 2):
    found = [{} for _ in range(count)]
    for number, pair in enumerate(found):
        for recorded in (number % 2 == 0, number % 2 == 1):
            for (owner, name, hook), wrap in zip(hooked, wrappers, strict=True):
                setattr(owner, name, wrap(hook if recorded else hook.__wrapped__))
            pair["with" if recorded else "without"] = step()
    return found


def own_bytes():
    """The ring and the recorder's tables."""
    mapped = sum(part.rss for part in psutil.Process().memory_maps() if "hangdoc-recorder" in part.path)
    recorder = sys.modules["_hangdoc_agent.recorder"]._recorder
    tables = [*vars(recorder).values(), *recorder.modules.values(), *recorder._ring._names]
    return mapped + sum(map(sys.getsizeof, tables))


def main():
    options = harness.parse(pairs=0, width=64)
    # Ranks that move between cores, and collections of garbage, make steps differ by more than the recorder does.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["RANK"]) % len(cores)]])
    harness.join()
    sizes = {"hidden_size": options.width, "intermediate_size": 2 * options.width}
    sizes |= {"num_attention_heads": 4, "num_hidden_layers": 32}
    engine = harness.shard(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)), options)

    def step():
        tokens = torch.randint(256, (2, options.width // 2))
        began, spent = time.perf_counter(), time.thread_time()
        loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        return (time.perf_counter() - began, time.thread_time() - spent), loss.item().hex()

    result = {"losses": [step()[1] for _ in range(options.steps)], "bytes": psutil.Process().memory_info().rss}
    if options.pairs:
        hooked = hooks()
        gc.freeze()
        result["pairs"] = pairs(hooked, lambda: step()[0], options.pairs)
        result |= {"timed": timed_pairs(hooked, step, min(options.pairs, MOST_TIMED_PAIRS)), "own_bytes": own_bytes()}
        assert not sys.modules["_hangdoc_agent.recorder"]._recorder.broken
    harness.log(f"result {json.dumps(result)}")
    harness.leave()


if __name__ == "__main__":
    main()
