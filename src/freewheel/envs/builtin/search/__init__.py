"""Questions that take several look-ups in a corpus."""
