"""The whole page. Its policy lets it load nothing, and run no script but its own."""

from __future__ import annotations

import base64
import hashlib
from importlib import resources

from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.report import wording
from hangdoc.report.closeup.views import Closeup
from hangdoc.report.html import answer, parts, rank_map, stack_tree, timeline, waits
from hangdoc.report.html.markup import Markup, sentence, tag
from hangdoc.report.versions import versions


def render(diagnosis: Diagnosis, closeup: Closeup) -> str:
    labels, script = parts.Labels(closeup), _asset("page.js")
    sections = {
        ("diagnosis", "Diagnosis"): answer.render(diagnosis, closeup),
        ("ranks", "Ranks"): rank_map.render(diagnosis, labels),
        ("stacks", "Stacks"): stack_tree.render(closeup, labels),
        ("waits", "Waits"): waits.render(closeup, labels),
        ("timeline", "Timeline"): timeline.render(closeup, labels),
        ("versions", "Versions"): _versions(diagnosis),
    }
    links = (tag("a", "", name, href=f"#{id}") for (id, name), content in sections.items() if content)
    body = tag(
        "body",
        "",
        _header(diagnosis),
        tag("nav", "", links, aria_label="Sections"),
        tag("main", "", sections.values()),
        tag("script", "", script),
    )
    return f"<!doctype html>\n{tag('html', '', _head(diagnosis, script), body, lang='en')}\n"


def _asset(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _head(diagnosis: Diagnosis, script: str) -> Markup:
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; base-uri 'none'"
    return tag(
        "head",
        "",
        tag("meta", charset="utf-8"),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "", wording.gist(diagnosis)),
        tag("style", "", _asset("page.css")),
    )


def _header(diagnosis: Diagnosis) -> Markup:
    verdict = diagnosis.verdict.upper()
    rest = wording.after_the_verdict(diagnosis).removeprefix(" ·")
    # Without a finding, the reason is the answer, and stands below.
    told = [*wording.circumstances(diagnosis), *[diagnosis.reason] * bool(diagnosis.findings)]
    title = tag("h1", "", tag("span", f"verdict {diagnosis.verdict}", verdict), rest)
    return tag("header", "", title, (tag("p", "", sentence(line)) for line in told))


def _versions(diagnosis: Diagnosis) -> Markup:
    items = (tag("li", "", tag("b", "", name), f" {version}") for name, version in versions(diagnosis))
    return parts.section("versions", "Versions", tag("ul", "same", items))
