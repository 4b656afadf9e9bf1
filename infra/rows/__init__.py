"""From data files to examples: readers, row shapes, the token cache and the order of rows."""
