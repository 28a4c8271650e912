"""What the chooser knows of each host."""
