"""How ranks talk to each other: tensors through a `Transport`, and messages over ZMQ."""
