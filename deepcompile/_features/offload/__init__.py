"""offload_optimizer: state in host memory."""
