"""What the targets share, whichever compiler generates their code: builders of MLIR text, storage, and views."""
