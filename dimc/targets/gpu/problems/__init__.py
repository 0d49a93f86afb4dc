"""Each fused op as a problem over strided operands, with nothing left of its dims but their sizes on the host.

A problem is all that a back end needs to write the op's kernel, so the back ends share the work of finding it.
"""
