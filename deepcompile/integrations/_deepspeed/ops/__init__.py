"""`deepcompile.ops`: of DeepSpeed's kernels, only Adam has a counterpart."""

from . import adam as adam
