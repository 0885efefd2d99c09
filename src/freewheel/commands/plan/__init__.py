"""`freewheel plan`: predicts a run's throughput and memory without running it. It needs no torch or GPU.

Start at `splits.py`, which tries each division of the devices. `simulation.py` times one division, from
`costs.py`, `traffic.py` and `workload.py`. `memory.py` estimates whether it fits, and `ranking.py` chooses.
"""
