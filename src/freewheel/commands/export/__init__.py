"""`freewheel export`."""
