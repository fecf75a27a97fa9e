"""CPU kernels. Each is written once, on the SIMD layer, and imported only when it must be compiled."""
