"""What the compiler writes and the runtime reads. A change here may be a change of the stored format."""
