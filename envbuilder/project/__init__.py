"""Read a user's own files into a Request."""
