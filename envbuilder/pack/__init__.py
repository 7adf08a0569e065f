"""A pack: one executable file that makes an environment offline. A shell script, then a tar, then a zip."""
