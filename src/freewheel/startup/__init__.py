"""What is settled before step 0: the model that a run starts from, and what its scores depend on.

Start with `starting_model.py`, which builds, warm-starts or finds the model. `score_conditions.py` tells a
resume which earlier scores can still be compared. `run_context.py` holds the results for the controller, and
`engine_check.py` compares each engine with the trainer.
"""
