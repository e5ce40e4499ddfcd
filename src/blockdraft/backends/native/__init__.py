"""Any model that a spec describes, as Python over the C++ kernels."""
