"""One reader per source format. Each returns `Rows`: the source's raw columns and the location of each row.

`loading/local_files.py` selects a reader by the file's suffix.
"""
