"""Running every line of a job file. Start with `dispatch`, which makes all the decisions."""
