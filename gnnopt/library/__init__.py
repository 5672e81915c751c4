"""An exported file as a C library: its plan as steps of the machine, with its kernels and weights."""
