"""What the compiler and the runtime both need, apart from the stored format."""
