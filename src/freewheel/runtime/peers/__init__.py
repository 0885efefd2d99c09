"""Direct connections between two of a run's processes, for calls that the controller or Ray mustn't relay.

`handshake.py` has each end prove that it has the run's key. Only then is anything unpickled. `listener.py` is
the end that serves, and `client.py` the one that calls. `repeatable.py` builds on both, for calls that have
to outlast a connection.
"""
