"""The backward passes of the rungs `cython-tiled` and `cpu`. Read `tiled.pyx` first."""
