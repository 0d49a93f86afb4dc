"""The tracer, `Tensor` and `Dim`, and the few functions that the rest of the library is made of."""
