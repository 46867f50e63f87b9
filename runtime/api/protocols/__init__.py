"""The wire APIs. Each turns its body into requests, and their replies into its JSON."""
