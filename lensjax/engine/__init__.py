"""The private engine that runs every network. docs/architecture.md follows one update."""
