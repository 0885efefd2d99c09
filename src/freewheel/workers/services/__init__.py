"""What runs inside workers. Each module implements one protocol of `freewheel.workers.api`.

The controller imports none of them, since all but `server.py` need torch.
"""
