"""Makes sure that no program can tell a lifted trace from eager.

One tensor stands for all the items of a list, and one value for both arms of a branch. They agree with eager's in
their numbers, but not in identity, type or history. The `Ledger` notes each such stand-in while a frame is traced,
and each module here looks for one way in which a difference could show.
"""
