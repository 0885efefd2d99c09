"""What runs inside a rollout worker. Start at `service.py`."""
