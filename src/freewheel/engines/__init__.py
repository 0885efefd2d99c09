"""Turning prompts into sampled tokens. Only `embedded` needs torch."""
