"""Direct connections between two of a run's workers, for calls that mustn't pass through the controller.

`handshake.py` has each end prove that it has the run's key. Only then is anything unpickled. `listener.py` is
the end that serves, and `client.py` the one that calls.
"""
