"""Pure tensor functions. An algorithm is an advantage, an objective, a correction and a normaliser.

To add an objective, write its function in `objectives.py` and give it a line in the table of
`config/algorithm_registry.py`. An advantage is added in the same way, in `advantages.py`, or in
`turn_advantages.py` if it differs by turn. `trainer/losses.py` puts the four parts together.

Tensor names end in their shape: G the episodes of a group, A action tokens, E episodes or other examples.
"""
