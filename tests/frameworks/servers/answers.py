"""The right answer for each server, live or recorded."""

from pathlib import Path

from tests.support.servers import chain_of, marked_line

JOB = Path(__file__).parent / "job"
CLIENTS = {
    "threaded": "by_requests",
    "blocking": "by_aiohttp",
    "awaiting": "by_httpx",
    "engine": "by_a_loop_in_a_thread",
    "aiohttp": "by_httpx",
    "gunicorn": "by_requests",
    "zeromq": "by_zeromq",
}
TROUBLES = ["stuck", "computes"]
RECORDED = ["engine", "aiohttp", "zeromq"]


def check(kind, trouble, report):
    (finding,) = report["findings"]
    assert report["verdict"] == "waiting"
    if trouble == "computes":
        assert finding["id"] == "busy-rank" and chain_of(report).endswith("is at work")
    else:
        line = marked_line(JOB / "serve.py", "awaits" if kind in ("awaiting", "aiohttp") else "stuck")
        place = finding["location"]
        assert (finding["id"], Path(place["file"]).name, place["line"]) == ("blocking-io", "serve.py", line)
