"""Layers that carry a state from token to token: short convolutions, Gated DeltaNet and Mamba2.

`interface` is where transformers' layers call us. `runs` cuts a pass's tree of tokens at its branch points,
into runs of consecutive tokens. `layout` carries each run's last state to the runs that follow it, with
`scan` (any device) or `fused_scan` (flash-linear-attention, on a GPU).
"""
