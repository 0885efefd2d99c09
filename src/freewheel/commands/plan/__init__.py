"""Predicts a run's throughput and memory without making it. It needs no torch and no device."""
