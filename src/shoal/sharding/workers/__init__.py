"""Training in which replicas do not sum their gradients: DiLoCo, and the 1-bit optimizers.

Each replica is then a *worker*: a shard group with its own copy of everything, under either
placement. A rank exchanges only its shard, with the ranks that have it in the other workers.

Note [A step of several workers]
--------------------------------
The step's report still goes to all ranks, so they have one loss, and all skip the same steps. A
worker's gradient is its sum times the number of workers, divided by the weights of all losses. So
the workers' mean is the exact gradient. The norm is the root mean square of theirs.
"""
