"""The back end for NVIDIA GPUs: it chooses an engine, compiles its kernels with NVRTC and launches them."""
