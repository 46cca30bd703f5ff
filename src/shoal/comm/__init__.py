"""Communication: how ranks find one another, exchange data, and detect that one has failed.

Importing this package makes `torch.distributed.init_process_group("shoal")` work. It has no public
names of its own. It imports only `system`, `_utils`, `config`, `job` and `errors`.
"""

from shoal.comm.backend.process_group import register as _register

_register()
