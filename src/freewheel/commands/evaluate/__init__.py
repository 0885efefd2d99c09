"""`freewheel eval`: scores a model outside any run, and keeps its episodes.

Start at `run.py`. `players.py` has the two kinds of model, Freewheel's own and a served one, and `folder.py`
what is stored.
"""
