"""Makes a Python look as if the libraries that oomcheck has rules for were not installed."""

import sys

sys.modules.update(bitsandbytes=None, deepspeed=None)
