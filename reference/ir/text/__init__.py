"""The pieces of MLIR's spelling, with no knowledge of any one op.

Reading builds up from `lexer` through `type_parser` and `attribute_parser` to `parser`, and
printing from `attribute_printer` to `printer`. `forms` and `writers` hold spellings that ops share.
"""
