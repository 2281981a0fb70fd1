"""The scheduler, the CPU and CUDA backends, weight storage, LoRA adapters and model files."""
