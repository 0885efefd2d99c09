"""Reading a run, also while it trains: `search.py` finds episodes, and `tail.py` follows a log."""
