"""hangdoc beside what people use today.

Each job hangs afresh for each tool, once. hangdoc, with `--no-agent`, must state the answer. A peer gets the rank where
its output sets the guilty ranks apart, and the line where it shows that line or the next. It gets the cause where it
names calls that differ, or shows a stuck call that is itself the cause. Seconds and lines are medians over the jobs
where the tool printed something. DETAIL's seconds are from the fault; the others are those of a command given 2 s after
it.

py-spy runs with `--subprocesses --nonblocking`. DETAIL has a timeout of 8 seconds, and DDP's construction log off,
where torch 2.13 crashes on gloo. A thread in each rank dumps the Flight Recorder, which is made for NCCL and may do
better there. `probing` is loaded from the start, as its wheel cannot inject, and only its Python frames count.

The cost to a healthy job is the step time of a tiny ZeRO-3 model on 2 ranks, as the median and range of 7 rounds of 3
s. Capture times are medians of 21 runs that take turns. A pause is the longest that any rank spends stopped by a
tracer, as the median of 3. Before Python 3.11, hangdoc's first read needs a run of py-spy for each rank, which is not
timed.
"""
