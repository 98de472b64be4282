"""The release, which checkpoints record."""

VERSION = "0.2.0"
