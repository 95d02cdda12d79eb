"""`send` and `recv`, which have links of their own and are never sent again."""
