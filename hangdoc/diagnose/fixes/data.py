"""Fixes in the data: a collator that adds what a batch lacks, and a sampler that gives all ranks one kind."""

from __future__ import annotations

import ast
import json
from dataclasses import replace

from hangdoc.diagnose.facts.batches import differing_batches
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.config.settings import has_no_code
from hangdoc.diagnose.fixes.dummy.site import written
from hangdoc.diagnose.fixes.set_up import Loader, find_loader, find_model_call
from hangdoc.diagnose.frameworks.batches import medium
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.source.branch import Branch, Sides
from hangdoc.diagnose.source.index import Scope
from hangdoc.diagnose.source.syncs import imported_names
from hangdoc.diagnose.source.syntax import argument, called_name, names_in, parsed
from hangdoc.evidence.values import MASK

_COLLATOR = '''\
class WithEveryInput:
    """Every rank must run every encoder. A batch that lacks an input gets a real sample's, outside the loss."""

    def __init__(self, collate, dataset, keys):
        self.collate, self.spares = collate, {}
        for index in range(len(dataset)):
            one = collate([dataset[index]])
            self.spares = {key: one for key in keys if one.get(key) is not None} | self.spares
            if len(self.spares) == len(keys):
                break

    def __call__(self, samples):
        batch = self.collate(samples)
        for key, spare in self.spares.items():
            if batch.get(key) is None:
                self.append(batch, spare, *batch["input_ids"].shape)
        return batch

    def append(self, batch, spare, rows, length):
        for name, value in spare.items():
            if not torch.is_tensor(value):
                continue
            if value.shape == spare["input_ids"].shape:  # its tokens go behind the last row's
                tail = torch.cat([value.new_zeros(rows - 1, value.shape[1]), value])
                tail = torch.full_like(tail, -100) if name == "labels" else tail
                batch[name] = torch.cat([batch.get(name, value.new_zeros(rows, length)), tail], dim=1)
            else:
                batch[name] = value if batch.get(name) is None else torch.cat([batch[name], value])'''

_BORROWER = '''\
def with_every_input(batch, keys):
    """Every rank must run every encoder. A batch that lacks an input gets another rank's rows, outside the loss."""
    dist, own, batch = torch.distributed, batch, dict(batch)
    held = [None] * dist.get_world_size()
    dist.all_gather_object(held, [key for key in keys if own.get(key) is not None])
    for key in keys:
        lenders = [rank for rank, each in enumerate(held) if key in each]
        if not 0 < len(lenders) < len(held):
            continue
        lends = dist.get_rank() == lenders[0]
        lent = [{name: value.cpu() for name, value in own.items() if lends and torch.is_tensor(value)}]
        dist.broadcast_object_list(lent, src=lenders[0])
        ours, theirs = batch["input_ids"], lent[0]["input_ids"]
        for name, value in lent[0].items() if batch.get(key) is None else ():
            parts = [batch.get(name), value.to(ours.device)]
            if value.shape == theirs.shape:  # one value for each token
                width, fill = max(ours.shape[1], theirs.shape[1]), -100 if name == "labels" else 0
                parts[0] = parts[1].new_zeros(ours.shape) if parts[0] is None else parts[0]
                parts[1] = torch.full_like(parts[1], fill) if name == "labels" else parts[1]
                parts = [torch.nn.functional.pad(each, (0, width - each.shape[1]), value=fill) for each in parts]
            batch[name] = torch.cat([each for each in parts if each is not None])
    return batch'''

_SAMPLER = '''\
class OneKindPerStep(torch.utils.data.Sampler):
    """Every rank must run the same modules, so all samples of a step have the same inputs."""

    def __init__(self, dataset, collate, batch_size, shard):
        self.ranks = torch.distributed.get_world_size()
        self.size, self.shard, self.epoch, self.kinds = batch_size * self.ranks, shard, 0, {}
        for index in range(len(dataset)):
            inputs = collate([dataset[index]]).items()
            kind = {(key, len(value) if isinstance(value, list) else 0) for key, value in inputs if value is not None}
            self.kinds.setdefault(frozenset(kind), []).append(index)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        generator, steps = torch.Generator().manual_seed(self.epoch), []
        self.epoch += 1
        for indices in self.kinds.values():
            order = torch.tensor(indices)[torch.randperm(len(indices), generator=generator)]
            filled = torch.arange(len(order) + -len(order) % self.size) % len(order)
            steps += order[filled].split(self.size)
        order = torch.cat([steps[at] for at in torch.randperm(len(steps), generator=generator)]).tolist()
        return iter(order[torch.distributed.get_rank() :: self.ranks] if self.shard else order)

    def __len__(self):
        total = sum(len(indices) + -len(indices) % self.size for indices in self.kinds.values())
        return total // self.ranks if self.shard else total'''

_TRAINER = """\
class OneKindTrainer({base}):
    def _get_train_sampler(self, *args):
        return OneKindPerStep(self.train_dataset, self.data_collator, self.args.train_batch_size, shard=False)"""

SAME_BATCHES = Fix(
    "Give all ranks the same kind of batch in each step.",
    "This needs a sampler that groups the samples by their inputs, across ranks.",
    "Batches are no longer mixed at random.",
)


def same_batches(case: Case) -> Fix:
    if not has_no_code(case):
        return SAME_BATCHES
    return Fix(
        "Train on one kind of sample in each run.",
        "List only data sets whose samples all have the same inputs, such as an image in each.",
        "The kinds are no longer mixed in one run.",
    )


def sampler(case: Case, sides: Sides) -> Fix:
    """Written out where the batches are seen to differ in what they hold."""
    loader = find_loader(case.code) if differing_batches(sides) else None
    made = loader and (_in_a_trainer if loader.is_a_trainer else _in_a_data_loader)(case, loader)
    if not made:
        return same_batches(case)
    needs = "It needs a data set that can be indexed, and reads all of it once at the start."
    cost = "Batches are no longer mixed at random, and a few samples are repeated to fill each kind's last step."
    return replace(SAME_BATCHES, detail=needs, cost=cost, edits=edits.merged(made))


def _in_a_trainer(case: Case, loader: Loader) -> list[Edit]:
    scope, call = loader.scope, loader.call
    changed = edits.replace(case.code, scope.file, call.func, "OneKindTrainer", in_place=True)
    if changed is None or called_name(call) == "dict":
        return []
    subclass = [*_TRAINER.format(base=ast.unparse(call.func)).split("\n"), ""]
    before = edits.insert_before(case.code, scope, scope.statement_of(call), subclass)
    return [_defined(case, scope, call, _SAMPLER), before, changed]


def _in_a_data_loader(case: Case, loader: Loader) -> list[Edit]:
    """Without a sampler of its own, a loader is split among the ranks by accelerate, or not at all."""
    scope, call = loader.scope, loader.call
    shards, size = argument(call, "sampler") is not None, argument(call, "batch_size", 1) or ast.Constant(1)
    is_prepared = bool(case.code.own_calls("prepare"))
    if isinstance(loader.dataset, ast.Call):  # built twice, it might not be the same
        return []
    if shards == is_prepared or argument(call, "batch_sampler") or ast.unparse(size) == "None":
        return []
    collate = loader.collate or parsed("torch.utils.data.default_collate")
    dataset = written(loader.dataset)[0]
    made = f"OneKindPerStep({dataset}, {written(collate)[0]}, {written(size)[0]}, shard={shards})"
    if (given := argument(call, "sampler")) is not None:
        changed = edits.replace(case.code, scope.file, _made_at(loader, given, made), made, in_place=True)
    else:
        kept = [each for each in call.keywords if each.arg not in ("dataset", "shuffle")]
        with_it = ast.Call(
            call.func, [ast.Name(dataset), *call.args[1:2]], [*kept, ast.keyword("sampler", parsed(made))]
        )
        changed = edits.replace(case.code, scope.file, call, written(with_it)[0])
    return [_defined(case, loader.scope, loader.call, _SAMPLER), changed] if changed else []


def _made_at(loader: Loader, sampler: ast.expr, new: str) -> ast.expr:
    """Where the present sampler is built, if the new one can be built there. Its `set_epoch` then reaches ours."""
    scope = loader.scope
    stores = scope.stores(sampler.id) if isinstance(sampler, ast.Name) else []
    statement = scope.parents[stores[0]] if len(stores) == 1 else None
    if not isinstance(statement, ast.Assign):
        return sampler
    is_ready = all(each.lineno < statement.lineno for name in names_in(parsed(new)) for each in scope.stores(name))
    return statement.value if is_ready else sampler


def _media_keys(branch: Branch) -> list[str]:
    """Of a language model that puts features where its text has placeholders, as all of transformers' do."""
    batches = differing_batches(branch.sides)
    has_placeholders = {"masked_scatter", "get_placeholder_mask"} & set(map(called_name, branch.hop.scope.calls))
    if not (batches and has_placeholders and all({"input_ids", "labels"} <= set(each) for each in batches)):
        return []
    media = (key for batch in batches for key, value in batch.items() if medium(key) and "float" in (value.dtype or ""))
    return sorted(set(media))


def borrowed(case: Case, branch: Branch) -> Fix | None:
    """For a loop of the user's own, whose batches may come from a stream."""
    keys, found = _media_keys(branch), find_model_call(branch.sides.ran, case.code)
    if not (keys and found) or case.layout.is_divided:
        return None
    scope, call, batch = found
    wrapped = f"with_every_input({batch.id}, {json.dumps(keys)})"
    if (changed := edits.replace(case.code, scope.file, batch, wrapped, in_place=True)) is None:
        return None
    return Fix(
        "Let a batch that lacks an input borrow another rank's rows, outside the loss.",
        "It needs every rank to make this call equally often, and room for twice as many rows.",
        "One tiny collective in each step, and a copy of a batch in those that differ. The loss does not change.",
        edits=edits.merged([_defined(case, scope, call, _BORROWER), changed]),
    )


def collator(case: Case, branch: Branch) -> Fix | None:
    keys, loader = _media_keys(branch), find_loader(case.code)
    if not (keys and loader) or (loader.collate is None and argument(loader.call, "processing_class")):
        return None
    default = "default_data_collator" if loader.is_a_trainer else "torch.utils.data.default_collate"
    dataset = written(loader.dataset)[0]
    collate = written(loader.collate)[0] if loader.collate else default
    wrapped = f"full_batches = WithEveryInput({collate}, {dataset}, {json.dumps(keys)})"
    code, file = case.code, loader.scope.file
    keyword = "data_collator" if loader.is_a_trainer else "collate_fn"
    changed = (
        edits.replace(code, file, loader.collate, "full_batches", in_place=True)
        if loader.collate
        else edits.with_keyword(code, file, loader.call, keyword, "full_batches", in_place=True)
    )
    if changed is None or MASK in wrapped:
        return None
    made = edits.insert_before(code, loader.scope, loader.scope.statement_of(loader.call), [wrapped])
    imports = ["from transformers import default_data_collator"] * (collate == "default_data_collator")
    return Fix(
        "Have the collator add the inputs that a batch lacks, behind its text and outside the loss.",
        "It needs a data set that can be indexed, and reads it at the start until it has met each kind.",
        "Such a batch grows by one sample. The loss does not change.",
        edits=edits.merged([_defined(case, loader.scope, loader.call, _COLLATOR, imports), made, changed]),
    )


def _defined(case: Case, scope: Scope, call: ast.Call, source: str, imports: list[str] | None = None) -> Edit:
    """At the top level of the file where that is in sight, so that the loader's workers can unpickle it."""
    node = scope.node
    has_torch = "torch" in imported_names(case.code, scope) or case.code.uses(scope.file, "torch")
    heading = [*["import torch"] * (not has_torch), *(imports or [])]
    lines = [*heading, *["", ""] * bool(heading), *source.split("\n"), "", ""]
    if isinstance(node, ast.Module) or node.col_offset:
        outermost = scope.statements_around(call.lineno)[0]
        return edits.insert_before(case.code, scope, outermost, lines)
    return Edit(scope.file, min(each.lineno for each in (node, *node.decorator_list)), 0, lines)
