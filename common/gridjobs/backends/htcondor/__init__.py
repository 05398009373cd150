"""HTCondor, by its commands, on a pool whose nodes share a file system."""
