"""What the outcomes of jobs say about each host."""
