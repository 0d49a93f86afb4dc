"""Functions of tensors: elementwise ones, reductions, contractions, reshaping, indexing and sorting."""
