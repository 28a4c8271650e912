"""The listings, for the command, the library, the API, rtop and the pages. Start at `table`."""
