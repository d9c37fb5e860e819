"""The report as JUnit XML: one test case, which fails if the job hung or did not end well."""

from __future__ import annotations

from xml.etree import ElementTree

from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.report import terminal, wording
from hangdoc.report.printable import printable


def render(diagnosis: Diagnosis, verbose: bool = False) -> str:
    outcome = _outcome(diagnosis)
    counts = {"tests": "1", "failures": str(int(outcome == "failure")), "errors": str(int(outcome == "error"))}
    suites = ElementTree.Element("testsuites", counts, name="hangdoc")
    suite = ElementTree.SubElement(suites, "testsuite", counts, name="hangdoc", skipped="0")
    case = ElementTree.SubElement(suite, "testcase", classname="hangdoc", name=printable(diagnosis.test or "job"))
    finding = wording.first_finding(diagnosis)
    if finding and finding.location:
        case.attrib.update(file=printable(finding.location.file), line=str(finding.location.line))
    body = ElementTree.SubElement(case, outcome or "system-out")
    if outcome:
        kind = finding.id if finding and diagnosis.verdict == "hung" else diagnosis.verdict
        body.attrib.update(message=printable(wording.gist(diagnosis)), type=kind)
    body.text = terminal.render(diagnosis, verbose)
    ElementTree.indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(suites, encoding="unicode")}\n'


def _outcome(diagnosis: Diagnosis) -> str | None:
    if diagnosis.verdict in ("hung", "failed"):
        return "failure"
    return "error" if diagnosis.ending and diagnosis.ending.by in ("timeout", "signal") else None
