Report=None
