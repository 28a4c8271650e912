"""Speed only: nothing here changes which host is chosen."""
