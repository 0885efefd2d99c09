"""One module for each group of sections of a recipe."""
