"""A language model under ZeRO-3 that samples during training, and stops when its own prompts are done."""

from benchmarks.planted.frameworks import of, with_open_loop
from benchmarks.planted.plan import Fault, Plan

_SIZE = "vocab_size=48, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2"


def _language_model(plan: Plan) -> None:
    plan.frees_weights = True
    family = plan.rng.choice(["Llama", "Qwen2", "Mistral"])
    config = f"transformers.{family}Config(\n    {_SIZE},\n    num_key_value_heads=2, eos_token_id=None,\n)"
    plan.model = f"transformers.{family}ForCausalLM({config})"
    plan.column("ids", *[[plan.rng.randrange(3, 48) for _ in range(5)]] * 2)
    plan.loss = '${ids|tokens} = torch.tensor($batch["ids"])\n$loss = $model(input_ids=$ids, labels=$ids).loss'


def length_from_the_reference(plan: Plan) -> None:
    _language_model(plan)
    plan.column("answer_length", 5, plan.rng.randint(1, 4))
    plan.add(
        "step_end",
        f"""
        if {plan.due()}:
            ${{budget|limit|new_tokens}} = max($batch["answer_length"])
            ${{answers|decoded|completions}} = $model.module.generate($ids, max_new_tokens=$budget)  #!
            ${{produced|n_generated}} = torch.tensor(float($answers.numel()))
            dist.all_reduce($produced)
        """,
    )


def stopping_criterion(plan: Plan) -> None:
    _language_model(plan)
    plan.column("turn_ends_at", 10, plan.rng.randint(6, 9))
    plan.add(
        "helpers",
        """
        class ${EndOfTurn|StopAtMarker}(transformers.StoppingCriteria):
            def __init__(self, ends):
                self.ends = torch.tensor(ends)

            def __call__(self, input_ids, scores, **kwargs):
                return self.ends <= input_ids.shape[1]


        def ${rollout|sample_replies|preview}(lm, prompts, ends):
            stop = transformers.StoppingCriteriaList([$EndOfTurn(ends)])
            return lm.generate(prompts, do_sample=True, max_new_tokens=32, stopping_criteria=stop)  #!
        """,
    )
    plan.add(
        "step_end",
        f"""
        if {plan.due()}:
            print($rollout($model.module, $ids, $batch["turn_ends_at"]).shape)  #!
            dist.barrier()
        """,
    )


FAULTS = tuple(
    Fault("zero3-unsynced-generate", plant, with_open_loop(of("zero3")))
    for plant in (length_from_the_reference, stopping_criterion)
)
