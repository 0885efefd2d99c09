"""Turns messages into tokens, and sampled tokens back into messages. It needs no torch.

Start at `renderer.py`, which joins a model's chat template (`template.py`) and tokenizer (`vocabulary.py`).
`reply.py` parses a sampled turn, with the tool-call formats in `formats/`. `trace_builder.py` and
`transcript.py` build the token traces that are trained on.
"""
