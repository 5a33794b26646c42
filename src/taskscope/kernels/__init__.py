"""What tuned kernels are built from: compilation, threads, the SIMD type and the choice of back end."""
