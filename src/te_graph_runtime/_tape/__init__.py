"""Run Python for real, and replay the kernels of the torch calls that it makes.

Note [Tape]
~~~~~~~~~~~
Python that no guard can stand in for is *live*: it runs on every call. Its torch calls are not
launched one by one. Each is looked up on the *tape*, a tree of the calls that have been made
before, and returns a *placeholder*: a tensor with a shape but no memory. The calls stay *pending*
until a *cut*, at which something needs their results. The pending calls are a *segment*::

    loss = criterion(model(x), y)   pending
    value = loss.item()             a cut: segment 1 is launched, and `loss` gets its memory
    loss.backward()                 autograd runs the backward graph of segment 1
    clip_grad_norm_(parameters, 1)  pending
    optimizer.step()                segment 2 is launched, since a scheduler may be next

A segment is nothing but torch calls, so no Python is ever run twice. It can always be made eagerly,
which is why a path that is new is right at once. One that recurs gets graphs like any module, if
its results await a backward, or else like any step. Its results are those whose placeholders
something still refers to. Each is filled with a real tensor, history included, so between two
segments there is nothing but ordinary torch.

Three things keep a placeholder from reaching code that would use its memory:

- A torch function mode sees every torch call. One is put off only if its `Signature` is known,
  from a real call with the same shapes and constants.
- A `CallWatch` sees every other call that the Python makes. A compiled function is a cut unless it
  is known to be harmless. That covers extensions, streams, generators, locks and torch's settings.
- A placeholder's own operators raise.

A module whose Python is fully understood is *skipped*: while its guard holds, the tape moves on by
all of its calls at once.
"""
