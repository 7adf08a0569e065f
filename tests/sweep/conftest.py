from tests.support.matrix_commands import cli, stacks  # noqa: F401
