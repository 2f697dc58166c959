import deepcompile.integrations._deepspeed  # noqa: F401
