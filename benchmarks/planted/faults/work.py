"""A rank that computes, polls or compiles while the others wait."""

from benchmarks.planted.plan import Fault, Plan


def _working_in(plan: Plan, function: str) -> None:
    plan.stage.busy, plan.stage.rests_in = True, function


def preprocessing_on_one_rank(plan: Plan) -> None:
    plan.step = None
    _working_in(plan, "$deduplicate")
    plan.add(
        "helpers",
        """
        def ${deduplicate|build_index|count_pairs}(documents):
            matches = 0
            for left in range(documents):  #!
                for right in range(left):  #!
                    matches += hash((left, right)) % 1024 == 0  #!
            return matches
        """,
    )
    plan.add("setup", f"if {plan.on_one_rank()}:\n    $deduplicate(2_000_000)  #!\ndist.barrier()")


def pattern_that_backtracks(plan: Plan) -> None:
    plan.suspects = plan.suspects[:1]
    plan.column("text", "a short caption", "a" * 60 + "!")
    _working_in(plan, "$is_clean")
    plan.add(
        "helpers",
        r"""
        def ${is_clean|only_words|passes_filter}(text):
            return re.fullmatch(r"(\w+\s?)+", text) is not None  #!
        """,
    )
    plan.add("step_start", '${usable|kept} = sum($is_clean(each) for each in $batch["text"])')


def scoring_in_a_child(plan: Plan) -> None:
    _working_in(plan, "$benchmark")
    plan.files["score.py"] = "print(sum(each * each for each in range(10**12)))\n"
    plan.add(
        "helpers",
        """
        def ${benchmark|run_scorer|external_eval}():
            subprocess.run([sys.executable, "score.py"], check=True)  #!
        """,
    )
    plan.add("step_end", f"if {plan.on_one_rank()} and {plan.due()}:\n    $benchmark()")


def polling_for_a_result(plan: Plan) -> None:
    plan.stage.rests_in = "$await_scores"
    plan.add(
        "helpers",
        """
        def ${await_scores|wait_for_eval|until_ready}(path):
            while not os.path.exists(path):  #!
                time.sleep(0.5)  #!
        """,
    )
    plan.add("step_end", f'if {plan.on_one_rank()} and {plan.due()}:\n    $await_scores("scores.json")')


def extension_built_on_one_rank(plan: Plan) -> None:
    plan.step = None
    _working_in(plan, "_run_ninja_build")
    plan.add(
        "helpers",
        """
        def ${build_kernels|load_ops|jit_ops}():
            code = "torch::Tensor twice(torch::Tensor x) { return x + x; }"
            return cpp_extension.load_inline("twice_op", code, functions=["twice"], extra_cflags=["-O3"])  #!
        """,
    )
    plan.add("setup", f"if {plan.on_one_rank()}:\n    $build_kernels()  #!\ndist.barrier()")


def compiled_path_for_long_samples(plan: Plan) -> None:
    plan.suspects = plan.suspects[:1]
    plan.column("length", 200, 9000)
    _working_in(plan, "compile_fx")
    plan.add(
        "helpers",
        """
        def ${squash|rescale|soft_clip}(tensor):
            return (tensor - tensor.mean()).tanh() * tensor.std()
        """,
    )
    plan.add(
        "step_start", 'if max($batch["length"]) > 8192:\n    $batch["x"] = torch.compile($squash)($batch["x"])  #!'
    )


FAULTS = (
    Fault("busy-rank", preprocessing_on_one_rank),
    Fault("busy-rank", pattern_that_backtracks),
    Fault("busy-rank", scoring_in_a_child),
    Fault("busy-rank", polling_for_a_result),
    Fault("compile-stall", extension_built_on_one_rank),
    Fault("compile-stall", compiled_path_for_long_samples),
)
