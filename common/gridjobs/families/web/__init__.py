"""What the backends for AI platforms share: machines by flavour, paged listings, and a script sent as one line."""
