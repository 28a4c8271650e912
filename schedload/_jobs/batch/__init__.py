"""`rschedule batch`: a file of jobs, and the log from which it resumes."""
