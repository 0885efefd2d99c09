"""`freewheel train` and `freewheel resume`: all that happens before and after the controller's loops.

Start at `run.py`. `prepare.py` checks the inputs and gets the model, `run_folder.py` creates or reopens the
folder, and `attempts.py` runs the controller and writes the summary.
"""
