"""Runs a traced job on the available devices. docs/architecture.md describes the parts."""
