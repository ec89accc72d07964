"""The models that the options in conf/model name. Each is an ordinary module that knows nothing of strategies."""
