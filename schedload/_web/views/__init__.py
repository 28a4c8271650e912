"""What each page shows, cut down to what a page can hold."""
