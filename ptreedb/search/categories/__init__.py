"""Exact search on text columns of high cardinality, where the spatial tree cannot prune.

Every mismatch costs the same, so most boxes are at the same distance from a query, and the points that have one of its
values are spread over the whole tree. This index splits the problem by *match set*: the subset of the indexed columns
in which a point equals the query. For each subset, the points are grouped by their values in it, and each group is a
k-d tree over the other, *residual* columns. Within one match set, the indexed columns add a constant to each distance.

Points are numbered by their rank in value order. Each node stores its minimum rank, so a node that can only tie with
the k-th neighbor is pruned as well. All arithmetic is that of `metric`, in float64 and in column order.
"""
