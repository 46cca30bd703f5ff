"""`Engine`, and the phases of a training step.

0. Setup: `engine.py` holds the public calls. `model_setup.py` fuses, slices and shards the model.
1. Backward, once per micro-batch: `backward_pass.py` weights the loss and runs autograd, whose
   gradients go to `shoal.sharding`. `loss_weights.py` infers the weight, with `loss_terms.py` and
   `label_counts.py`. `unmanaged_optimizers.py` keeps other optimizers from using the gradients.
2. Reduction: `Stepper.finish_reduction` in `step.py` checks that the ranks agree, completes the
   gradient sums, and computes their norm.
3. Update: `Stepper.update` clips and runs the optimizers. `after_update` steps the schedulers.

It may import any folder but `cli`, `recipes`, `diagnostics`, `launch` and `compat`.
"""

from shoal.checkpoint.load.loader import Loaded
from shoal.engine.engine import Engine, backward
from shoal.engine.step import StepStats
from shoal.profile.results import Profile

__all__ = ["Engine", "Loaded", "Profile", "StepStats", "backward"]
