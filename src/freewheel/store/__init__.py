"""The run folder: everything that a run writes, and the ways to read it back.

Start at `folder.py` for the layout, and at `run_store.py`, which opens a folder for writing.
`ledger.py` records episodes, `steps.py` is the redo log, and `journal.py` writes metrics and events.
`episodes.py` and `readers` read a run, also while it trains. `text_index.py` speeds up the search for text.
"""
