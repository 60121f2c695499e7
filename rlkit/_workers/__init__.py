"""Worker processes that each hold one object, and the memory that they share with their parent.

`pool` is the parent's side and `serve` the worker's. They talk over a `channel`, are started and
stopped by a `supervisor`, and exchange bulk data through `shared` arrays.

Of `multiprocessing` only the connections are used. Its processes run the user's script again, its
fork server is configured for the whole program, and its named memory and its processes can outlive
a killed parent.
"""
