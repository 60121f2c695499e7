"""The CPU engine: from a trace to machine code, through LLVM.

`lowering` turns the trace's operators into `values` by the `rules`, and `fusion` decides which of
those get memory and a kernel. `nests` and `tiles` write the kernels, in the terms of `ir` and
`maths`, and `loading` compiles them. An `executable` places the values with `memory`, and has the
`runtime` call the kernels in order.
"""
