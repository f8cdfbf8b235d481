"""Weight formats in plain torch, on any device. These definitions are what the kernels are tested against."""
