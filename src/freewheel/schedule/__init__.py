"""Decides what is sampled and what is trained on, and when. No torch, no I/O, and the clock is passed in.

Start with `scheduler.py`, which enforces the bound on staleness. `buffer.py` has its rule for the next
batch, and `admission.py` for how many groups run. `breaker.py` and `timeouts.py` recognise outages.
"""
