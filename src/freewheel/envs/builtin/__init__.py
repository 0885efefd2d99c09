"""The environments that a recipe can name, as listed in `envs/loading.py`.

Start with `calculator.py`, the smallest. Their prompts, tasks, tool docstrings and results are what models
were trained on, so a change of wording is a change of behaviour.
"""
