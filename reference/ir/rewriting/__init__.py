"""What passes share: `rules` replaces ops throughout a function, and `builder` writes new ones."""
