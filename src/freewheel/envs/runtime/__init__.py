"""Calls users' environments, in worker processes or in this one.

Start with `session.py`. A `Session` is the controller's side of one episode, and holds every time-out, limit
and retry of a tool call. It calls the methods of `protocol.py`, which `instance.py` carries out on the user's
object. `host.py` decides where instances live: here, or in the workers of `pool.py`, which run `service.py`.
`worker_link.py` decides which episode is at fault when a worker is lost.
"""
