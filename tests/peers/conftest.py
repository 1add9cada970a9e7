import os

# GPTQModel does not start on fewer than four CPUs.
os.cpu_count = lambda count=os.cpu_count(): max(count, 4)  # noqa: B008
