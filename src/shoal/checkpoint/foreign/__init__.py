"""Reads other tools' checkpoints, without importing those tools or running code from the files.

To support another format, write a module with these two functions, and add it to `FORMATS`:

    matches(names: list[str]) -> bool    Whether a folder with these file names is in the format.
    read(files: Files) -> Checkpoint     Parses the metadata, and leaves the tensors on disk.

`engine.load` and `shoal checkpoint` then accept the folder of one such checkpoint. To find the
latest or a given step among several, extend `readers.py`. `Checkpoint` is in `format/contents.py`,
and `archives.py` reads `torch.save` files. Test it on a real sample, kept in `tests/saved/`.
"""

from shoal.checkpoint.foreign import dcp, deepspeed

FORMATS = (dcp, deepspeed)  # The first that matches is used, so put variants of DCP before it.
