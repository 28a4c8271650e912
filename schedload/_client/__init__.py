"""Talking to choosers. Every `rschedule best` imports this, so it imports little itself."""
