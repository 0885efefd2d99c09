"""Ways to score an episode that environments share."""
