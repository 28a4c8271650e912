"""Plans: a job or a batch as a whole, with what it waits for and what follows its end."""
