"""HTML reports, and snapshots that put them to the test."""

import json
import re

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence import fileformat
from hangdoc.evidence.hosts import Gap, Reach
from hangdoc.report.closeup.whole import close_up
from hangdoc.report.html import document
from tests.support.constructed import recorded
from tests.support.jobs import hangdoc

# It has no white space, so that it also tests how a long word wraps.
HOSTILE = (
    "\"'></script></style></title></pre><img/src=x/onerror=alert(1)><script>alert(2)</script><!--&lt;\u202e\x1b[2J"
)
AS_SHOWN = HOSTILE.replace("\u202e", "\\u202e").replace("\x1b", "\\x1b")


def closeup_of(snapshot):
    closeup = close_up(diagnose(snapshot), snapshot)
    assert closeup.faults == []
    return closeup


def page_of(snapshot):
    diagnosis = diagnose(snapshot)
    closeup = close_up(diagnosis, snapshot)
    assert closeup.faults == []
    return document.render(diagnosis, closeup)


def first_divergences(evidence, folder):
    """Of each row that the page's timeline marks so: its name, and what each set of ranks did."""
    hangdoc("analyze", evidence, "--report", page := folder / "timeline.html")
    rows = re.findall('<th scope="row">([^<]*) <span class="flag">First divergence<(.*?)</tr>', page.read_text())
    return {name: re.findall("<code>(.*?)</code>", cells) for name, cells in rows}


def spoiled(text):
    """The text is in a file's name, a function's, a module's, a type's, a key, a source line, and more."""
    data, written = fileformat.encode(recorded("speech")), json.dumps(text)[1:-1].encode()
    for name in (b"/speech_fusion", b'"fit_one', b".bridge", b'"Transcriber', b'"node01', b'"words', b'"3.11'):
        assert name in data
        data = data.replace(name + b'"', name + written + b'"').replace(name + b".", name + written + b".")
    snapshot = fileformat.decode(data)
    for source in snapshot.sources.values():
        source.blocks = {first: block.replace("\n", f" # {text}\n") for first, block in source.blocks.items()}
    snapshot.test, snapshot.ranks[0].versions, snapshot.ranks[2].id = text, {"torch": text}, f"pid {text}"
    snapshot.reach, snapshot.gaps = Reach("ssh", text), [Gap(text, "failed", text, text)]
    return snapshot
