"""capture(): replays a function as a CUDA graph wherever that gives the function's own result."""
