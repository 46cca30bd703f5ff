"""`Engine`, and the phases of a training step.

0. Setup: `engine.py` holds the public calls. `model_setup.py` fuses, slices and shards the model.
1. Backward, once per micro-batch: `backward_pass.py` weights the loss and runs autograd, whose
   gradients go to `shoal.sharding`. `loss_weights.py` infers the weight, with `loss_terms.py` and
   `label_counts.py`. `unmanaged_optimizers.py` keeps other optimizers from using the gradients.
   `forward_backward` also calls the script's loss function (`loss_function.py`), and on a pipeline
   follows a schedule (`pipeline_run.py`).
2. Reduction: `reduction.py` completes the gradient sums, computes their norm, and checks
   that the ranks agree (`step_report.py`).
3. Update: `step.py` keeps the edits of the script (`script_edits.py`), clips, and runs optimizers.

`ordinary_loop.py` makes torch's own calls run these phases. The script then sees the gradient
through `gradients.py` and `sharded_grad.py`, the optimizer's state through `optimizer_state.py`,
and its averages of the weights through `averages.py`.

It may import any folder but `cli`, `recipes`, `diagnostics`, `launch` and `compat`.
"""

from shoal.checkpoint.load.loader import Loaded
from shoal.engine.engine import Engine, backward
from shoal.engine.model_setup import dequantize
from shoal.engine.step import StepStats
from shoal.profile.results import Profile

__all__ = ["Engine", "Loaded", "Profile", "StepStats", "backward", "dequantize"]
