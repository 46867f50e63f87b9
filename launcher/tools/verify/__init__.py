"""`flipserve verify`: checks a running server's answers against its own cold prefills."""
