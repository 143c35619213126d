"""Compaction: keeps the latest record of each key, at its offset.

It first *decides*, with a bit for each record, and then *rewrites* once. Deciding needs the keys of
the dirty segments in `key_map`. If they do not fit, it takes a share of their hashes in each pass.
`job` is one compaction of one partition, `draft` writes its new segments through `rewrite`, and
`cleaner` says when there is to be one.
"""
