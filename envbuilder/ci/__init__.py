"""Workflows for GitHub Actions and GitLab, and what their logs show."""
