"""The `dim` dialect: dims, types, ops, and how programs are built, checked, evaluated and kept in MLIR."""
