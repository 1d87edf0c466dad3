"""Choose a graph for each call, or run it eagerly, in the place of a module's forward."""
