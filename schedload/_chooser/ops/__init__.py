"""The operations that a client can ask for."""
