"""The kernel targets, which run kernel programs: XLA, CPU and CUDA."""
