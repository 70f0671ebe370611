"""`attnladder bench`: the rung `cpu` against its peers and against the machine."""
