"""The routes, who may call them, and the reading and writing of their bodies."""
