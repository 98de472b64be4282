"""Models written for other libraries. Each library is imported on first use."""
