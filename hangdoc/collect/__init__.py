"""Everything that touches a live system. It reads, never writes, and redacts as it reads.

`system` shows a process as the kernel does, `container` where it runs, `memory` its objects, `stacks` its frames, and
`frameworks` what each library keeps there. With those, `discovery` finds a job's ranks. `rank` samples one, adding its
`gpu`, `source` and `local_waits`. `capture` samples them all, adds their `lifecycle`, what their `agent` has recorded
and what shows `without_stacks`, and makes the snapshot. `remote` has that done on other hosts.
"""
