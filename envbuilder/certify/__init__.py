"""Run checks in a target and grade them."""
