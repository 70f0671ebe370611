"""How the rung `cpu` shares out its work: the `plan`, its `workspace`, and a `pool` of threads."""
