"""A kernel in a module of its own: triton reads its source from the file, and needs live annotations."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def softmax(source, result, width, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(source + places, mask=columns < width, other=-1e30)
    raised = tl.exp(row - tl.max(row, axis=0))
    tl.store(result + places, raised / tl.sum(raised, axis=0), mask=columns < width)
