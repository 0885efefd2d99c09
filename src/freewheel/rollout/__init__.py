"""Task sources, and playing one episode."""
