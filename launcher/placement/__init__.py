"""Starts and watches the ranks: on this host, on several nodes, or under Ray."""
