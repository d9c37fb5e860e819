"""When to look, and what to do with the result. Each step builds on those before it.

`dump` looks at a job once, and `output` delivers the report. `watch` looks until the job ends or hangs, and `ending`
acts on a hang. `cluster` does the same across hosts. `run` is the job's parent, and watches it from its start.
"""
