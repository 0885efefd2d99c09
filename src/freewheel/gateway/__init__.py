"""Agents that bring their own loop, and call the policy through OpenAI's API."""
