import os

# Triton kernels run on the CPU, in Triton's interpreter. It reads this when they are defined.
os.environ["TRITON_INTERPRET"] = "1"
