"""On a GPU a rank may rest anywhere after the paths part. So every pair of places is judged (constructed snapshots)."""

import itertools
import sys

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from tests.support.jobs import JOBS
from tests.support.places import collect_places, paired

pytestmark = [pytest.mark.live, pytest.mark.exhaustive]
# For each of SKIPS, how many pairs of places tell the module.
NAMED = {
    "trained": (239, 162, 126),
    "frozen": (191, 111, 81),
    "recomputed": (287, 207, 168),
    "first-step": (333, 275, 215),
    "order-lost": (34, 9, 4),
    "evaluating": (46, 18, 6),
}
SETTINGS = list(NAMED)
SKIPS = {
    "no-picture": ("eye", "picture"),
    "no-expert-0": ("experts.members.0", "expert"),
    "no-expert-2": ("experts.members.2", "expert"),
}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    return collect_places(sys.executable, tmp_path_factory.mktemp("places"))


def line_of(word):
    lines = (JOBS / "every_place.py").read_text().splitlines()
    return next(number for number, text in enumerate(lines, 1) if "# parts over" in text and text.endswith(word))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("path", ["all", *SKIPS])
def test_ranks_on_one_path_have_never_parted(places, setting, path):
    assert len(places[setting, path]) >= 8
    for pair in itertools.product(places[setting, path], repeat=2):
        diagnosis = diagnose(paired(*pair))
        assert diagnosis.verdict == "inconclusive"
        (finding,) = diagnosis.findings
        assert finding.confidence == "low"
        assert finding.id == ("transport-stall" if pair[0] is pair[1] else "unknown")


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("path", SKIPS)
def test_what_is_named_is_right(places, setting, path):
    module, word = SKIPS[path]
    named = 0
    for pair in itertools.product(places[setting, "all"], places[setting, path]):
        diagnosis = diagnose(paired(*pair))
        (finding,) = diagnosis.findings
        assert not diagnosis.notes
        assert (diagnosis.verdict == "hung") == (finding.id == "zero3-divergent-module")
        if finding.confidence == "high":
            assert finding.suspect_ids == ["1"]
        if finding.modules:  # some pairs show that the paths have parted, and not over what
            assert (finding.modules, finding.suspect_ids, finding.location.line) == ([module], ["1"], line_of(word))
            named += 1
    assert named == NAMED[setting][list(SKIPS).index(path)]


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_founding_shape_is_decided(places, setting):
    """One rank gathers the tower's first weights, and the other those of the layer after the tower."""

    def entering(path, module):
        stops = places[setting, path]
        modules = [each.path for each in stops[0].models["model"].modules]
        return next(stop for stop in stops if stop.ranks[0].zero3[0].entering == modules.index(module))

    diagnosis = diagnose(paired(entering("all", "eye.0"), entering("no-picture", "experts.members.0")))
    assert diagnosis.verdict == "hung"
    assert diagnosis.findings[0].summary == "Rank 1 skipped eye, which rank 0 ran. Rank 1's batch has no image."
    assert diagnosis.findings[0].values[0].values == [(["1"], "None"), (["0"], "Tensor[2, 4]")]
