"""Inference: turns prompts into sampled tokens and their log-probabilities.

Start with `protocol.Engine`, which is all that the rest of Freewheel asks of an engine. `router` spreads
episodes over engines, and `remote` reaches one in a worker process. There are two implementations:
`embedded`, the only part that needs torch, and `servers`, for vLLM and SGLang.
"""
