"""The front process: its HTTP server, readiness, supervisor and signals."""
