"""Random identifiers. `${save|store|dump}` in a template offers names, and `$save` stands for the one drawn."""

import random
import re

_PLACEHOLDER = re.compile(r"\$\{([\w|]+)\}|\$(\w+)")
_COMMON = """
    model|net|network|learner|policy optimizer|opt|optim|solver loader|batches|train_dl|feed batch|sample|item|pack
    loss|objective|err|cost step|it|i|idx|n_iter epoch|ep|sweep rank|me|global_rank|proc_id world|world_size|n_procs
    hidden|h|z|feats|act inputs|x|signal|source row|record|example|entry rows|records|examples|entries
    Net|Forecaster|Ranker|Denoiser|Tagger|Surrogate Block|Layer|Cell|Unit|Mixer Shard|Corpus|Samples|JsonlData
    Runner|Experiment|Loop|Solver|Coach main|run|launch|entry_point train|fit|optimise|run_training
    collate|make_batch|merge|to_tensors track|note|log_event|journal replicas|dp_group|peers param|p|weight
    mesh|dp_mesh|grid part|child|sub accelerator|accel|acc ds_config|zero_config|ds stream|iterator|cursor
    script|pretrain|finetune|run_job|distill|sft library|modeling|components|core|parts data|shards|corpus|prepared
"""


class Names:
    def __init__(self, rng: random.Random, templates: list[str]) -> None:
        offers = _COMMON.split() + [offer for each in templates for offer, _ in _PLACEHOLDER.findall(each) if offer]
        self._drawn: dict[str, str] = {}
        for offer in offers:
            key, *_ = choices = offer.split("|")
            if key not in self._drawn:
                self._drawn[key] = rng.choice([each for each in choices if each not in self._drawn.values()])

    def fill(self, template: str) -> str:
        return _PLACEHOLDER.sub(lambda found: self._drawn[(found[1] or found[2]).split("|")[0]], template)
