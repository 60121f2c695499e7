"""The GPU back end: Inductor compiles a trace, and CUDA graphs replay it, alone or in loops."""
