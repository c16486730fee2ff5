"""The quantized scan: an exact kNN access path for wide tables, in which bounding boxes prune little.

`quantization` encodes each point as int16 codes with a known error. `kernels` compares all pairs of codes and refines
the few that can be neighbors in float64. `search` schedules those kernels on threads.
"""
