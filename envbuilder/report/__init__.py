"""Merge results into one outcome for each row, and show them."""
