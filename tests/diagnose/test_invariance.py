"""A finding follows from what the frameworks do, and not from how the ranks are numbered or the code is named."""

import json
import re

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.constructed import recorded, report_of
from tests.support.disguises import own_names, renamed, renumbered, replacer
from tests.support.scenarios import RECORDED

each_scenario = pytest.mark.parametrize("scenario", RECORDED, ids=lambda scenario: scenario.name)
few_examples = settings(max_examples=2, deadline=None, derandomize=True, database=None, phases=[Phase.generate])


def gist(finding, numbers):
    return (
        finding["id"],
        finding["confidence"],
        sorted(numbers[rank] for rank in finding["suspect_ranks"]),
        sorted(finding["modules"]),
        finding["step"],
        len(finding["fixes"]),
    )


def places(finding):
    """Which of several ranks' lines is shown first may follow their numbers."""
    return {place["line"] for place in (finding["location"], *finding["related_locations"]) if place}


@each_scenario
@few_examples
@given(data=st.data())
def test_renumbering_the_ranks_moves_the_blame_along(scenario, data):
    snapshot, same = recorded(scenario.name), list(range(scenario.ranks))
    # The last is a rank that was never started.
    numbers = [*data.draw(st.permutations(same).filter(lambda order: order != same)), scenario.ranks]
    (before,), (after,) = (report_of(each)["findings"] for each in (snapshot, renumbered(snapshot, numbers)))
    assert gist(after, [*same, scenario.ranks]) == gist(before, numbers)
    assert not before["location"] or before["location"]["line"] in places(after)


@each_scenario
@few_examples
@given(data=st.data())
def test_renaming_changes_nothing_but_the_names(scenario, data):
    snapshot = recorded(scenario.name)
    names = own_names(snapshot)
    order = data.draw(st.permutations(range(len(names))))
    padding = data.draw(st.text("xyz", max_size=9))
    new = {name: f"q{padding}{number}q" for name, number in zip(names, order, strict=True)}
    disguised = renamed(snapshot, new)
    assert set(own_names(disguised)).isdisjoint(names) and names
    restore = replacer({disguise: name for name, disguise in new.items()})
    text = json.dumps(report_of(disguised)["findings"], ensure_ascii=False)
    after = json.loads("".join(map(restore, re.split(r"(\\n|dummy_)", text))))  # a name may follow either
    before = report_of(snapshot)["findings"]
    for finding in before:  # only a name tells that an input is an image
        finding["summary"] = re.sub(r" (Rank \d+'s batch has|The batches of) .*", "", finding["summary"])
    assert after == before
