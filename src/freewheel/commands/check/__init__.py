"""Tests environments and rewards with scripts in place of a model."""
