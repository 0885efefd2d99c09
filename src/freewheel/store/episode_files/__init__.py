"""The folder `episodes`: the text and the tokens of episodes that rollout workers played.

SQLite can't take writers on several hosts, so each worker appends to files of its own. An episode counts as
stored only once the controller has given it a row in episodes.db, which holds its location.

`layout.py` says where an episode is, `rows.py` how a row refers to it, and `writer.py` is a worker's end.
"""
