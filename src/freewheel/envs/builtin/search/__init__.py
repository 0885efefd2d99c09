"""Questions that take several look-ups in a corpus.

Start with `env.py`. `corpus.py` finds passages, `archipelago.py` generates the built-in corpus, and
`proposer.py` is the other role in self-play.
"""
