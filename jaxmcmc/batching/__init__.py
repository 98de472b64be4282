"""Evaluate a program written for one chain on many, with the chain axis last in every intermediate array.

`jax.vmap` moves the chain axis to the front at the first broadcast, gather or concatenation, so SIMD units
work along short, strided rows. Applying `vmap` to one equation at a time keeps the chain axis contiguous
in memory, which makes indexed models three times as fast. See docs/architecture.md.
"""
