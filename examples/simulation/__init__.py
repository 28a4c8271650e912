"""A made-up farm. Its hosts and users speak the real protocol, but no job is ever run."""
