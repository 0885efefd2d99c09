"""`freewheel serve`: a checkpoint or an export behind the gateway's routes.

Start at `run.py`. `target.py` finds the model, `prompts.py` turns a request into the tokens that training
would have had, `engine.py` samples in a worker, and `replies.py` joins those into a streamed response.
"""
