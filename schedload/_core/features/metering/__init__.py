"""What is held and what is really used, summed over periods of the wall clock."""
