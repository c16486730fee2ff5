"""Exact neighbor search: the spatial tree (a Peano count tree) and the access paths behind `NeighborIndex`."""
