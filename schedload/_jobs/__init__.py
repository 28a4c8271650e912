"""Running jobs on held hosts. docs/architecture.md follows one job through these files."""
