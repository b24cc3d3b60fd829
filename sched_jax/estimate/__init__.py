"""Estimates of what a real scheduler cannot know: jobs' remaining work and speeds."""
