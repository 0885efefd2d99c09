"""Starts a worker process, calls it with types, and sees it die.

Start with `service.py`, which shows how a service is declared, started and called. `worker.py` is the
controller's end of a connection, and `server.py` is the worker's. `local.py` and `ray/runtime.py` are the two
places where workers can run, and `protocol.py` is what both provide.
"""
