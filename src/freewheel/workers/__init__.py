"""Places, starts and supervises the trainer's ranks, the engines and the evaluators.

Start with `api.py`, which lists every call to them, and `manager.py`, which starts them where `placement.py`
says. The supervisors and `restarts.py` replace those that die. `colocation.py` has the trainer's devices
generate while it waits. The code that runs inside the workers is in `services/`.
"""
