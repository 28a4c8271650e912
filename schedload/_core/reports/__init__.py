"""The farm as rows and text."""
