"""Parts of a run with no model and no process, on a virtual clock or on made-up rewards."""
