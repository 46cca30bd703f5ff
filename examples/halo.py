"""Heat spreads through a plate whose rows are divided among the ranks.

Each step needs one row from each neighbour. A rank writes its edge rows straight into their memory
and signals, so there is no receive and no barrier, and only neighbours wait for each other.

    shoal run -n 4 examples/halo.py
"""

import torch
import torch.distributed as dist

import shoal.symmetric

ROWS_PER_RANK, COLUMNS, STEPS = 64, 256, 500


def relax(plate):
    """The interior after one step: each point becomes the mean of its four neighbours."""
    return (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4


def main():
    dist.init_process_group("shoal")
    rank, size = dist.get_rank(), dist.get_world_size()
    whole = torch.rand(
        size * ROWS_PER_RANK + 2, COLUMNS, generator=torch.Generator().manual_seed(0)
    )
    first = rank * ROWS_PER_RANK

    # A rank's rows lie between two halo rows. Steps alternate between two copies, so a neighbour
    # that is one step ahead never writes to the one that is being read.
    plates = shoal.symmetric.empty((2, ROWS_PER_RANK + 2, COLUMNS))
    plates.local[:] = whole[first : first + ROWS_PER_RANK + 2]
    plates.barrier()

    # For each neighbour: the row that it needs, and the halo in which it keeps that row.
    edges = {rank - 1: (1, -1), rank + 1: (-2, 0)}
    edges = {peer: rows for peer, rows in edges.items() if 0 <= peer < size}
    for step in range(STEPS):
        old, new = step % 2, (step + 1) % 2
        plates.local[new, 1:-1, 1:-1] = relax(plates.local[old])
        for peer, (edge, halo) in edges.items():
            plates.put_signal(peer, plates.local[new, edge], (new, halo))
        for peer in edges:
            plates.wait_signal(peer)

    plates.barrier()
    if rank == 0:
        ours = torch.cat([plates.peer(peer)[STEPS % 2, 1:-1] for peer in range(size)])
        for _ in range(STEPS):
            whole[1:-1, 1:-1] = relax(whole)
        print(f"{size} ranks match one process: {torch.equal(ours, whole[1:-1])}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
