"""The one table through which the engine reaches grids, atoms, filters and other libraries.

Each function answers one question of the engine with an object of a declared type. A subject is
imported only when a run needs it, and importing this module loads no torch.
"""
