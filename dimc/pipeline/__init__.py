"""Text and audio in, text out."""
