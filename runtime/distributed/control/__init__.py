"""The ZMQ channels that carry plans, results and requests."""
