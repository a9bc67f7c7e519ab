"""Turns JSON features into tokens.

`json_scanner` locates the keys and values, `normalization` copies the values as case-folded text,
`values` classifies and hashes each one, `extraction` produces one row's tokens, and `token_names`
writes their stored names. `tokenizer` is the entry point.
"""
