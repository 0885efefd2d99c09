"""The engine that runs a transformers model in a worker process, on a CPU or a GPU.

Start with `engine.EmbeddedEngine.step`. It schedules tokens, gives them cache slots (`prefix_tree`), runs the
model on them (`kv_cache`) and samples (`sampling`). `state_cache` holds the states of recurrent layers.
`graph_decoder`, `paged_attention` and `state_step` decode on a GPU, and need Triton.
"""
