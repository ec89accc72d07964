"""The datasets that the options in conf/data name. Augmentation draws from torch's global generator only."""
