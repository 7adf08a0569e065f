"""The certificate: its record, its levels, and whether one still counts."""
