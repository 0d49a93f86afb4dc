"""All that belongs to IREE: the lowering to its input, the forms that avoid its faults, and running its compiler."""
