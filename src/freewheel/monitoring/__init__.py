"""Watches a run, and tells the user about it through metrics, events and the terminal.

Start with `step_reporter.py`, which writes each step's row of metrics. `health/` reads those rows for alarms,
`failures.py` handles failing episodes, `mismatch.py` compares engine and trainer, and `watchdog.py` notices
a run that has stalled.
"""
