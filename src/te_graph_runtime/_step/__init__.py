"""Graph a whole training step, which is what `graph_step` does.

Note [Steps]
~~~~~~~~~~~~
Each kind of call goes through four real steps, and then replays::

    1  eager       torch creates the optimizer's state, compiles and tunes
    2  surveyed    a trace finds the variables that its Python uses; see Note [Variables]
    3  verified    they must be afterwards as they were before, or else the Python has effects
    4  captured    nothing is launched yet, so after a failure the call simply runs eagerly

A replay skips the step's Python, except for *host calls*: methods of torch, such as a scheduler's
``step``, that a capture notes without running them, and that every replay runs. One that launches
kernels itself ends a *part*, so a step may be several graphs::

    part 0    zero_grad, forward, backward, clipping    then Adafactor.step()
    part 1    the update of an average of the weights   then scheduler.step()
"""
