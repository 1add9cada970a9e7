import os

import torch

# GPTQModel does not start on fewer than four CPUs.
os.cpu_count = lambda count=os.cpu_count(): max(count, 4)  # noqa: B008
# ModelOpt compiles one function with this, which PyTorch 2.16 no longer has.
vars(torch.jit).setdefault("script", lambda function: function)
