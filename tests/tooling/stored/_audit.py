"""A user's own module, which the stored patch `own_module` calls."""

captures = []


def note(layers, hooked):
    captures.append((layers, hooked))
