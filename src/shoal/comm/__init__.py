"""How ranks find one another, talk, and learn that one of them has failed.

Importing this package makes `torch.distributed.init_process_group("shoal")` work. It has no public
names of its own.
"""

from shoal.comm.backend.process_group import register as _register

_register()
