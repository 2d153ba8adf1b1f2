"""nvcc joins loads across gaps, and says by a pragma which bytes it wants."""

import numpy as np
import pytest

from tests.sim.support import aligned
from tests.sim.test_launch import kernel
from tilec import sim


def load(words, mask, stored=-1, skew=0):
    """The first warp loads 16 bytes and returns its four words, while the second stores to one of them."""
    body = f"""
      ld.param.u64 %rd1, [words]; mov.u32 %r0, %tid.x;
      setp.eq.u32 %p0, %r0, {32 if stored >= 0 else 99}; @%p0 st.global.u32 [%rd1+{4 * max(stored, 0)}], 77;
      setp.ne.u32 %p1, %r0, 0; @%p1 ret;
      .pragma "used_bytes_mask {mask}";
      ld.global.v4.u32 {{%r1, %r2, %r3, %r4}}, [%rd1+{skew}];
      st.global.v4.u32 [%rd0], {{%r1, %r2, %r3, %r4}};"""
    source, out = aligned(4 * words).view(np.int32), aligned(16).view(np.int32)
    source[:] = np.arange(words)
    sim.run_ptx(kernel(body, ".param .u64 out, .param .u64 words"), [out, source], grid=1, block=64)
    return out.tolist()


def test_a_gap_may_be_stored_to_and_reads_as_poison():
    assert load(4, 0xF00F, stored=1) == [0, -1, -1, 3]


def test_the_padding_may_lie_past_the_end():
    assert load(3, "0xfff") == [0, 1, 2, -1]


def test_single_bytes_count():
    assert load(4, 0x1E1F) == [0, -255, 255, -253]


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (sim.RaceError, {"words": 4, "mask": 0xF00F, "stored": 3}),
        (sim.AccessError, {"words": 3, "mask": 0xF00F}),
        (sim.AccessError, {"words": 8, "mask": 0xF00F, "skew": 4}),
    ],
)
def test_what_is_used_is_checked_as_ever(error, arguments):
    with pytest.raises(error):
        load(**arguments)
