"""Pure tensor functions. An algorithm is one advantage, one objective and one normaliser.

Tensor names end in their shape: G the episodes of a group, A action tokens, E episodes.
"""
