"""Scripts that run inside the target. They import the standard library, each other and the stack."""
