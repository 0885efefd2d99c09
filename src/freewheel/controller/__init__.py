"""The controller and its loops: the only place where the parts meet."""
