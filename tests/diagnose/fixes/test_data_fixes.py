"""The collator and the sampler: where they are offered, and what their code does (constructed snapshots)."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import SourceFile
from hangdoc.evidence.values import Value
from tests.support.constructed import divergence, report_of, tensor

# No dummy can be written for it: the call has a string that the snapshot lacks.
MODEL = """
def forward(self, input_ids, labels, pixel_values=None):
    h = self.embed_tokens(input_ids)
    if pixel_values is not None:
        h = h.masked_scatter(input_ids == 9, self.eye(pixel_values, "…"))
    return self.head(h)
"""
LOADER = """\
def loader(samples, collate):
    sampler = DistributedSampler(samples)
    return DataLoader(samples, 2, sampler=sampler, collate_fn=collate)"""
TRAINER = """\
def loader(samples, collate):
    return Trainer(train_dataset=samples, data_collator=collate)"""


def fixes(script, packaged=False, batches_differ=True):
    text = dict.fromkeys(("input_ids", "labels"), tensor(2, 4, dtype="int64"))
    full = {**text, "pixel_values": tensor(2, 3)}
    held = [
        {**each, "batch": Value("mapping", "dict", items=each if batches_differ else text)} for each in (text, full)
    ]
    snapshot = divergence(
        MODEL, ["embed_tokens", "eye", "head"], ["eye"], {"pixel_values": Value("none"), **held[0]}, held[1]
    )
    if packaged:
        snapshot = fileformat.decode(fileformat.encode(snapshot).replace(b"/job/", b"/env/site-packages/models/"))
    snapshot.sources["/job/main.py"] = SourceFile({1: script})
    return report_of(snapshot)["findings"][0]["fixes"]


def mended(script, fix):
    lines = script.split("\n")
    for edit in sorted(fix["edits"], key=lambda edit: -edit["line"]):
        assert edit["file"] == "/job/main.py"
        lines[edit["line"] - 1 : edit["line"] - 1 + edit["replaces"]] = edit["lines"]
    names = {"DataLoader": DataLoader, "DistributedSampler": DistributedSampler, "Trainer": dict}
    exec("\n".join(lines), names)
    return names["loader"]


def sample(number, has_an_image):
    tokens = torch.tensor([9 if has_an_image else 1, 2, 3, number + 10])
    return {"input_ids": tokens, "labels": tokens} | ({"pixel_values": torch.ones(3)} if has_an_image else {})


def collate(samples):
    keys = {key for each in samples for key in each}
    return {key: torch.stack([each[key] for each in samples if key in each]) for key in keys}


SAMPLES = [sample(number, number % 3 == 2) for number in range(14)]


def test_sampler_gives_all_ranks_one_kind_in_a_step_and_every_sample_in_an_epoch(monkeypatch):
    loader, epochs = mended(LOADER, fixes(LOADER)[0]), []
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        batches = loader(SAMPLES, collate)
        epochs.append([list(batches), list(batches)])
        assert len(batches) == len(epochs[-1][0]) == 4
    numbers = []
    for ours, theirs in zip(*epochs, strict=True):
        steps = [torch.cat([one["input_ids"], other["input_ids"]]) for one, other in zip(ours, theirs, strict=True)]
        assert all(len(set(step[:, 0].tolist())) == 1 for step in steps)
        numbers.append(torch.cat(steps)[:, -1].tolist())
    assert set(numbers[0]) == set(numbers[1]) == set(range(10, 24)) and numbers[0] != numbers[1]


def test_packaged_model_gets_a_collator_that_adds_an_image_outside_the_loss():
    offered = fixes(TRAINER, packaged=True)
    collator = mended(TRAINER, offered[0])(SAMPLES, collate)["data_collator"]
    batch, plain = collator(SAMPLES[:2]), collate(SAMPLES[:2])
    assert (batch["input_ids"] == 9).sum() == len(batch["pixel_values"]) == 1
    assert batch["input_ids"][:, :4].equal(plain["input_ids"]) and batch["labels"][:, :4].equal(plain["labels"])
    assert (batch["labels"][:, 4:] == -100).all()
    assert collator(SAMPLES[1:3])["input_ids"].equal(collate(SAMPLES[1:3])["input_ids"])
    assert not any("site-packages" in edit["file"] for fix in offered for edit in fix["edits"])


@pytest.mark.parametrize(
    ("script", "batches_differ"),
    [
        (LOADER, False),
        (f"{LOADER}\ndef more(others):\n    return DataLoader(others)", True),
        ("def loader(own_shard):\n    return DataLoader(own_shard, 2, shuffle=True)", True),
    ],
    ids=["batches-are-alike", "two-loaders", "each-rank-has-its-own-data"],
)
def test_no_sampler_is_written_where_it_might_not_help(script, batches_differ):
    assert [fix["edits"] for fix in fixes(script, batches_differ=batches_differ)] == [[], []]
