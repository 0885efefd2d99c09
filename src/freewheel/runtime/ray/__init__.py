"""Workers on a Ray cluster.

`cluster.py` joins the cluster and reserves room. `actor.py` runs on a node, `actor_client.py` is the
controller's end of it, and `runtime.py` builds the `Runtime` from those.
"""
