"""Loading a policy, and running it on packed tokens. `folder` and `tiny_tokenizer` need no torch."""
