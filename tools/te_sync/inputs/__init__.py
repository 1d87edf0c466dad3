"""What generation reads: the lock, the series of patches and upstream's files."""
