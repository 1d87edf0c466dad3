"""Generate the runtime from a pinned Transformer Engine release and the patch series.

Each of these imports only the ones below it:

- ``editing`` and ``selection``: the names that patches import.
- ``commands``: what ``tools/sync.py`` does and prints.
- ``build``: runs the series and checks the result.
- ``project``: the files of a checkout.
- ``inputs``: the lock, the series and upstream's files.
- ``language``: patterns and edits.
- ``errors``.

The build hook imports ``project`` and ``build.interface`` before anything is installed, so those
two, and every ``__init__.py``, need only the standard library.
"""
