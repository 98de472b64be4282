"""Answers from independent draws or independent chains, each with a stated guarantee."""
