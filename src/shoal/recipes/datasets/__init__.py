"""Turns people's data into samples of tokens, in a cache that all ranks map.

- `sources.py` finds what `--data` names. `text_files.py` and `tables.py` read its rows.
- `layouts.py` recognises a row by its columns, and `documents.py` checks its messages.
- `encoder.py` tokenises it. For a conversation, `replies.py` and `chat_template.py` make the text.
- `corpus.py` does that for all rows in parallel, `samples.py` cuts the result to a length, and
  `cache.py` keeps both.
- `splits.py` holds samples out and mixes sources. `packing.py` makes a forward pass's tensors, as
  far as `probes.py` finds that the model can take them.
"""
