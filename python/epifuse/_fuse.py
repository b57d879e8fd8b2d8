fuse=unfuse=None
