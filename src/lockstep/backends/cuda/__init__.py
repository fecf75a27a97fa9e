"""The back end for NVIDIA GPUs: Triton kernels, on memory and CUDA graphs from PyTorch."""
