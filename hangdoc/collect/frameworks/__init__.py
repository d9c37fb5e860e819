"""What each framework keeps in a rank's memory, in a module of its name.

`engines`, `mesh`, `replicas` and `trainers` hold what several of them have in common.
"""
