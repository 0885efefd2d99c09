"""Turning recorded episodes into new weights. `plan` and `prefixes` need no torch."""
