"""Building blocks for kernels: JIT compilation, intrinsics, SIMD, hashing and packed columns."""
