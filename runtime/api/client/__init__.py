"""The front end's connection to the leader, and the replay of requests after a restart."""
