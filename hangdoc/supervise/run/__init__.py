"""`hangdoc run`: the processes around the job.

The supervisor is the job's parent. It passes on signals, keeps the time limit and kills, and does nothing that can
block. The observer does all the looking and reporting, so its faults cost the job nothing. The witnesses only receive
signals. The job inherits their terminal and descriptors: none of its input or output passes through hangdoc.
"""
