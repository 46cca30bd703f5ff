"""Pipeline parallelism for a model that is neither traced nor edited.

Note [Pipeline terms]
---------------------
- A *stage* is a run of consecutive blocks, with the layers around them (`stages.py`). Stage s is on
  rank s mod N of the pipeline axis, so an interleaved schedule gives each rank several.
- *Outer code* is all that runs outside those modules: the loss function, and the `forward` of the
  modules that hold the blocks. Every stage runs it, from its beginning.
- A *stage pass* (`stage_pass.py`) is one stage's run of it for one micro-batch. It ends at a *cut*,
  where the code calls a module of another stage.
- The *tape* (`tape.py`) has the results of what earlier stages computed. A pass replays those until
  it reaches the last cut, and computes from there on.

`schedules.py` orders the forward and backward passes, `links.py` carries their messages, and
`engine/pipeline_run.py` runs them. `pipeline.py` connects all that to the model.
"""
