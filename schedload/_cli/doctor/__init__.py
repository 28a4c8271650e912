"""The checks of `rschedule doctor`. Each gives findings."""
