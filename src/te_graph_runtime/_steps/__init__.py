"""Graph a function that may run a backward and update parameters: a step, or a segment of one.

Note [Steps]
~~~~~~~~~~~~
A survey traces one real call. A capture then launches nothing, so after a failure the call simply
runs eagerly. See Note [Life cycle].

A replay launches one graph and skips the function's Python, except that it repeats its stores and
keeps the optimizers' counts. A step that needs more of its Python runs live. See Note [Tape].
"""
