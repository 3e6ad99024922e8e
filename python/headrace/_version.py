__version__ = "0.2.0"
# What the stand-in for DeepSpeed calls itself: the release whose interface it follows.
DEEPSPEED_VERSION = "0.20.4+headrace"
