"""The library. Every `rschedule best` imports it, so it imports little itself."""
