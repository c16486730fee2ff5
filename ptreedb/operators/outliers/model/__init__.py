"""The executor of the model-based methods, `auto` and `context`, for tables of any size.

It scans the training rows twice, for exact counts and for a bounded sample, and fits a model. Then it scores the
rows in independent batches, on threads or on a cluster. Results do not depend on the batches or on row order.

reader    decodes a batch to the matrix that the model takes
tasks     splits rows into batches, and runs a task on each
fitting   fits and caches the model
series    finds the time column, and adds the evidence of `detectors.series`
vectors   samples each vector column, and adds the evidence of `detectors.far_vectors`
rules     findings that need no model: unparsed cells, unknown groups, a constant batch
scoring   scores and ranks the rows
descriptions  a row's column, expected value and reason, as text
run       builds the result

For `explain` and plots, `cells` describes each cell of a row, `similar_rows` finds rows to show beside it, and
`bands` recomputes the expected values of a series.
"""
