"""Work that a warp or a warpgroup can leave out at run time, with no change to any result."""
