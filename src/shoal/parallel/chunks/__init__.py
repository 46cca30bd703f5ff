"""Long sequences in chunks, after FPDT (Yao et al., 2024). `../sequence.py` installs it.

A block takes one chunk of the tokens at a time, and its attention looks back at the keys and values
of the earlier ones. Of each chunk, forward keeps only the block's input and what attention made.
Those are *idle* until backward, and may be offloaded. Backward takes the chunks in reverse, and
recomputes the rest of each.

- `blocks.py` runs a block's chunks, and `kernels/chunked_attention.py` has the arithmetic.
- `masks.py` reads the model's mask without building it, as it grows with the square of the length.
- `idle.py` keeps idle tensors: where they are, on the host or on disk.
"""
