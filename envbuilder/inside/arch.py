"""The one platform that environments are built for, in each tool's spelling."""

MACHINE = "x86_64"  # uname -m, wheel tags, environment markers
PLATFORM = "linux-64"  # conda's name, which stacks and certificates record
CUDA_TARGET = f"{MACHINE}-linux"  # the toolkit's folder under targets/
ARCH_NAME = "x86-64"  # for people
