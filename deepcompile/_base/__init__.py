"""Options, torch's private APIs, the kernels, and building and loading the C++."""
